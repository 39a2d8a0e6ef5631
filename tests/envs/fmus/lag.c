/* Independent lags, tau x' = gain k u - x, behind both FMI 2 and FMI 3.
 *
 * Value references index `v`, in rows of four for the arrays. The token picks a flaw.
 */
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { TAU, GAIN, U, X, K, DX, RATE, N, MODE, ON, FAULT, LOAD, CALLS, GEAR, BOOST, USES, ROWS };
enum { OK, WARNING, DISCARD, ERROR, FATAL };
enum { FRESH, CONFIGURING, INITIALISING, STEPPING, FAILED };
enum { ASKS_TO_END = 5, SILENT_WARNING };

typedef void Log2(void *, const char *, int, const char *, const char *, ...);
typedef void Log3(void *, int, const char *, const char *);
typedef struct {
    double v[ROWS][4], time;
    int state;
    bool ends;
    char flaw[32];
    Log2 *log2;
    Log3 *log3;
} Lag;

static int instances;

/* After a fatal status no instance may be called, so every call is counted from then on. */
static bool dead;
int forbidden_calls;
static int called(int status) { return forbidden_calls += dead, dead |= status == FATAL, status; }

static bool has(Lag *m, const char *flaw) { return !strcmp(m->flaw, flaw); }

static void clear(Lag *m) {
    memset(m->v, 0, sizeof m->v);
    m->v[TAU][0] = 2, m->v[GAIN][0] = m->v[N][0] = m->v[MODE][0] = m->v[ON][0] = 1;
    for (int i = 0; i < 4; i++) m->v[K][i] = 1;
    m->time = m->ends = m->state = 0;
}

static Lag *create(const char *token) {
    called(OK);
    if (!strcmp(token, "unlicensed") || (!strcmp(token, "alone") && instances)) return NULL;
    instances++;
    Lag *m = calloc(1, sizeof *m);
    strncpy(m->flaw, token, sizeof m->flaw - 1);
    clear(m);
    return m;
}

static int reset(Lag *m) {
    double x = m->v[X][0], uses = m->v[USES][0];
    if (has(m, "reset fails")) return ERROR;
    clear(m);
    m->v[USES][0] = uses;
    if (has(m, "reset keeps state")) m->v[X][0] = x;
    return OK;
}

static int step(Lag *m, double time, double size) {
    if (m->state != STEPPING || fabs(time - m->time) > 1e-9) return ERROR;
    if (has(m, "fixed step")) size = 0.25;
    int fault = time >= 2 ? m->v[FAULT][0] : OK, status = fault == ASKS_TO_END ? DISCARD : fault;
    if (fault == SILENT_WARNING) return m->time += size, WARNING;
    if (m->log2) m->log2(NULL, "lag", status, "", "residual %d", 5 + (int)time);
    if (m->log3) m->log3(NULL, status, "", time == 2 ? "residual 7" : "residual 1.5e-3");
    m->ends = fault == ASKS_TO_END;
    if (status > WARNING) return m->state = FAILED, status;
    double gain = m->v[GAIN][0] * m->v[MODE][0] * m->v[ON][0];
    for (int i = 0; i < m->v[N][0]; i++) {
        double push = m->v[U][i] + m->v[GEAR][0] + m->v[BOOST][0];
        double settled = gain * m->v[K][i] * push + m->v[LOAD][0];
        m->v[X][i] = settled + (m->v[X][i] - settled) * exp(-m->v[RATE][0] * size);
        m->v[DX][i] = m->v[RATE][0] * (settled - m->v[X][i]);
    }
    m->time += size, m->v[CALLS][0]++;
    return status;
}

static int initialised(Lag *m) {
    m->v[RATE][0] = 1 / m->v[TAU][0], m->v[USES][0]++, m->state = STEPPING;
    m->v[DX][0] = m->v[U][0] + m->v[GEAR][0] + m->v[GAIN][0]; /* shows the start values */
    return m->v[TAU][0] == 13 ? ERROR : m->v[TAU][0] == 14 ? FATAL : OK;
}

static bool may_set(Lag *m, unsigned r) {
    if (r == U || r == LOAD || r == GEAR || r == BOOST) return m->state >= INITIALISING;
    return r == GAIN || m->state == (r == N ? CONFIGURING : FRESH);
}

#define COUNT(m, r) (size_t)(r == U || r == X || r == K || r == DX ? m->v[N][0] : 1)
#define ACCESS(V, NAME, T, GIVEN, ...) \
    int fmi##V##Get##NAME(Lag *m, const unsigned *r, size_t n, T *values __VA_ARGS__) { \
        if (GIVEN != COUNT(m, *r)) return ERROR; \
        for (size_t i = 0; i < GIVEN; i++) values[i] = m->v[*r][i]; \
        return called(OK); \
    } \
    int fmi##V##Set##NAME(Lag *m, const unsigned *r, size_t n, const T *values __VA_ARGS__) { \
        if (GIVEN != COUNT(m, *r) || !may_set(m, *r)) return ERROR; \
        for (size_t i = 0; i < GIVEN; i++) m->v[*r][i] = values[i]; \
        return called(OK); \
    }
#define ACCESS2(NAME, T) ACCESS(2, NAME, T, n, )
#define ACCESS3(NAME, T) ACCESS(3, NAME, T, count, , size_t count)
#define COMMON(V) \
    int fmi##V##Reset(Lag *m) { return called(reset(m)); } \
    int fmi##V##Terminate(Lag *m) { return called(OK); } \
    void fmi##V##FreeInstance(Lag *m) { called(OK), free(m); } \
    int fmi##V##EnterInitializationMode(Lag *m) { return m->state = INITIALISING, OK; } \
    int fmi##V##ExitInitializationMode(Lag *m) { return called(initialised(m)); }

COMMON(2) ACCESS2(Real, double) ACCESS2(Integer, int) ACCESS2(Boolean, int)
COMMON(3) ACCESS3(Float64, double) ACCESS3(Float32, float) ACCESS3(Boolean, bool)
ACCESS3(Int32, int32_t) ACCESS3(Int64, int64_t) ACCESS3(UInt64, uint64_t)

Lag *fmi2Instantiate(char *name, int kind, char *token, char *resources, Log2 **callbacks) {
    Lag *m = create(token);
    if (m) m->log2 = callbacks[0];
    return m;
}
int fmi2SetupExperiment(Lag *m) { return OK; }
int fmi2DoStep(Lag *m, double time, double size) { return called(step(m, time, size)); }
int fmi2GetBooleanStatus(Lag *m, int kind, int *value) { return *value = m->ends, called(OK); }

Lag *fmi3InstantiateCoSimulation(char *name, char *token, char *resources, bool visible,
                                 bool logs, bool events, bool early, void *wanted, size_t count,
                                 void *environment, Log3 *log) {
    Lag *m = create(token);
    if (m) m->log3 = log;
    return m;
}
int fmi3EnterConfigurationMode(Lag *m) { return m->state = CONFIGURING, OK; }
int fmi3ExitConfigurationMode(Lag *m) { return m->state = FRESH, OK; }
int fmi3DoStep(Lag *m, double time, double size, bool final, bool *event, bool *ends) {
    int status = called(step(m, time, size));
    return *ends = m->ends, status;
}
