/* A ball for model exchange, behind both FMI 2 and FMI 3. It bounces, and gets a kick at 0.25 s. */
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { HEIGHT, SPEED, RISE, PULL, GRAVITY, THRUST, KICK, ROWS };
enum { OK, ERROR = 3 };
typedef struct { double v[ROWS], time; bool in_event, kicked; } Ball;
typedef struct { int again, ends, nominals, states, timed; double time; } EventInfo;

static Ball *create(void) {
    Ball *m = calloc(1, sizeof *m);
    m->v[HEIGHT] = 1, m->v[GRAVITY] = 10;
    return m;
}

static bool update(Ball *m) {
    if (m->v[HEIGHT] <= 0 && m->v[SPEED] < 0) m->v[SPEED] *= -0.8, m->v[HEIGHT] = 1e-12;
    if (m->time >= 0.25 - 1e-12 && !m->kicked) m->v[SPEED] += m->v[KICK], m->kicked = true;
    return !m->kicked;
}

static int rates(Ball *m, double *dx) {
    dx[0] = m->v[SPEED], dx[1] = m->v[THRUST] - m->v[GRAVITY];
    return m->v[GRAVITY] == 13 && m->time > 0.1 ? ERROR : OK;
}

#define COMMON(V, REAL) \
    int fmi##V##Get##REAL(Ball *m, unsigned *r, size_t n, double *x) { return *x = m->v[*r], OK; } \
    int fmi##V##Set##REAL(Ball *m, unsigned *r, size_t n, double *x) { return m->v[*r] = *x, OK; } \
    int fmi##V##EnterInitializationMode(Ball *m) { return OK; } \
    int fmi##V##ExitInitializationMode(Ball *m) { return m->in_event = true, OK; } \
    int fmi##V##EnterEventMode(Ball *m) { return m->in_event ? ERROR : (m->in_event = true, OK); } \
    int fmi##V##EnterContinuousTimeMode(Ball *m) { return m->in_event = false, OK; } \
    int fmi##V##SetTime(Ball *m, double time) { return m->time = time, OK; } \
    int fmi##V##GetContinuousStates(Ball *m, double *x) { return memcpy(x, m->v, 16), OK; } \
    int fmi##V##SetContinuousStates(Ball *m, double *x) { return memcpy(m->v, x, 16), OK; } \
    int fmi##V##GetNominalsOfContinuousStates(Ball *m, double *x) { return x[0] = x[1] = 1, OK; } \
    int fmi##V##GetEventIndicators(Ball *m, double *z) { return *z = m->v[HEIGHT], OK; } \
    int fmi##V##CompletedIntegratorStep(Ball *m) { return OK; } \
    int fmi##V##Terminate(Ball *m) { return OK; } \
    void fmi##V##FreeInstance(Ball *m) { free(m); }

COMMON(2, Real) COMMON(3, Float64)

Ball *fmi2Instantiate(void) { return create(); }
int fmi2SetupExperiment(Ball *m) { return OK; }
int fmi2GetDerivatives(Ball *m, double *dx) { return rates(m, dx); }
int fmi2NewDiscreteStates(Ball *m, EventInfo *info) {
    return *info = (EventInfo){.timed = update(m), .time = 0.25}, m->in_event ? OK : ERROR;
}

Ball *fmi3InstantiateModelExchange(void) { return create(); }
int fmi3GetContinuousStateDerivatives(Ball *m, double *dx) { return rates(m, dx); }
int fmi3GetNumberOfContinuousStates(Ball *m, size_t *n) { return *n = 2, OK; }
int fmi3GetNumberOfEventIndicators(Ball *m, size_t *n) { return *n = 1, OK; }
int fmi3UpdateDiscreteStates(Ball *m, bool *again, bool *ends, bool *nominals, bool *states,
                             bool *timed, double *time) {
    return *timed = update(m), *time = 0.25, m->in_event ? OK : ERROR;
}
