/* Commissioning an exported controller beside a PI, on oven.py's oven. This is all C.
 *
 *     make demo DEMO_FLAGS="--out oven"
 *     cc -O2 -Ioven examples/oven_main.c oven/controller.c -lm -o commission && ./commission
 *
 * The PI runs the oven while the learned controller watches. It then hands over. Later the learned
 * controller's thermometer fails, so the PI takes over until that has been sound for a while.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "controller.h"

enum { ENABLED = 100, SENSOR_FAILS = 260, SENSOR_RECOVERS = 290, STEPS = 400, DEAD_STEPS = 3 };

typedef struct {
    float temperature, element, duties[DEAD_STEPS];
} oven;

/* On a real oven, this writes to the heater and waits one sample time. */
static void heat(oven *plant, float duty, int step) {
    const float power = 2500, loss = 7, capacity = 3000, ambient = 293;
    plant->element += 0.4f * (power * plant->duties[step % DEAD_STEPS] - plant->element);
    plant->duties[step % DEAD_STEPS] = duty;
    const float surplus = plant->element - loss * (plant->temperature - ambient);
    plant->temperature += CONTROLLER_SAMPLE_SECONDS * surplus / capacity;
}

static float measured(const oven *plant) {
    return plant->temperature + 0.7f * ((float)rand() / (float)RAND_MAX - 0.5f);
}

static float within_limits(float duty) { return fminf(fmaxf(duty, 0), 1); }

int main(void) {
    static const char *const modes[] = {"learned", "shadow", "bad input", "unfamiliar", "limit"};
    const float kp = 0.022f, ki = 0.0009f;
    oven plant = {330, 0, {0}};
    float integral = 0.2f, duty = 0;
    int last_mode = -1;
    controller_state state;

    if (controller_self_test()) return puts("This build does not compute the controller."), 1;
    controller_reset(&state);
    for (int step = 0; step < STEPS; step++) {
        const float set_point = step < 180 ? 345 : 360, reading = measured(&plant);
        const int has_failed = SENSOR_FAILS <= step && step < SENSOR_RECOVERS;
        const float observation[] = {has_failed ? NAN : reading, set_point};
        const float error = set_point - reading, fallback = within_limits(kp * error + integral);
        const float last_duty = duty;

        const int mode = controller_supervise(&state, observation, 0, &fallback, step >= ENABLED, &duty);

        /* The PI follows the duty that was applied, so that it is always ready to take over. */
        integral = within_limits(mode == CONTROLLER_LEARNED ? duty - kp * error : integral + ki * error);
        heat(&plant, duty, step);
        if (mode != last_mode || step == STEPS - 1)
            printf("step %3d: %-10s %.1f K for %.0f K, and the duty moves by %+.3f\n", step,
                   modes[mode], plant.temperature, set_point, duty - last_duty);
        last_mode = mode;
    }
    return 0;
}
