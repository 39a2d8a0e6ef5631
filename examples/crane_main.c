/* An exported controller holds the load of crane.py's crane on its target. This is all C.
 *
 *     quickstudy train belief examples/crane.py:Crane --vary "payload=uniform(1,5)" --out run
 *     quickstudy export run crane.c
 *     cc -O2 -I. examples/crane_main.c crane.c -lm -o crane && ./crane 4.5 40
 *
 * The arguments are the payload in tonnes, and the number of steps.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "crane.h"

enum { TROLLEY, ROPE, TROLLEY_SPEED, ROPE_SPEED, ANGLE, RATE };

/* On a real crane, this writes to the drives and reads the sensors. It gives the miss in metres. */
static float move(float *x, const float *set_speed, float payload) {
    const float dt = 0.2f, lag = 0.25f + 0.03f * payload, excess = payload - 3;
    const float gust = 0.035f * ((float)rand() / (float)RAND_MAX - 0.5f);
    for (int n = 0; n < 2; n++) {
        const float acceleration = (set_speed[0] - x[TROLLEY_SPEED]) / lag;
        x[TROLLEY_SPEED] += dt * acceleration;
        x[ROPE_SPEED] += dt * (set_speed[1] - x[ROPE_SPEED]) / lag;
        const float swing =
            9.81f * sinf(x[ANGLE]) + acceleration * cosf(x[ANGLE]) + 2 * x[ROPE_SPEED] * x[RATE];
        x[RATE] += dt * (gust - swing / (6 + x[ROPE]) - x[RATE]);
        x[TROLLEY] += dt * x[TROLLEY_SPEED];
        x[ANGLE] += dt * x[RATE];
        x[ROPE] = fmaxf(x[ROPE] + dt * x[ROPE_SPEED], -5);
    }
    const float length = 6 + x[ROPE] + 0.25f * excess;
    const float outward = x[TROLLEY] + 0.15f * excess + length * sinf(x[ANGLE]);
    return hypotf(outward, length * cosf(x[ANGLE]) - 6);
}

int main(int count, char **words) {
    const float payload = count > 1 ? (float)atof(words[1]) : 4.5f;
    const long tenth = (count > 2 ? atol(words[2]) : 40) / 10;
    float observation[CRANE_OBSERVATION_SIZE] = {0.4f, -0.3f}, action[CRANE_ACTION_SIZE];
    float reward = 0;
    crane_state state;

    if (crane_self_test()) return puts("This build does not compute the controller."), 1;
    crane_reset(&state);
    for (long step = 0; step < 10 * tenth;) {
        double total = 0;
        do {
            if (crane_step(&state, observation, reward, step == 0, action))
                puts("A sensor has failed. The drives hold, and then stop.");
            reward = -move(observation, action, payload);
            total -= reward;
        } while (++step % tenth);
        printf("up to step %ld it misses by %.4f m", step, total / tenth);
#ifdef CRANE_ESTIMATE_SIZE
        float mean[CRANE_ESTIMATE_SIZE], std[CRANE_ESTIMATE_SIZE];
        crane_estimate(&state, mean, std);
        printf(", and puts the payload at %.2f +- %.2f t", mean[0], std[0]);
#endif
        puts("");
    }
    return 0;
}
