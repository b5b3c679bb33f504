/* Running a GPU's program on the CPU, for the stand-in GPU and the simulated one. */
#ifndef SV_TESTS_SUPPORT_FAKE_PROGRAM_H
#define SV_TESTS_SUPPORT_FAKE_PROGRAM_H

#include "src/kernels/program.h"

struct fake_run {
    /* Where the bytes behind a pointer are. It may refuse what a GPU could not reach. */
    void *(*reach)(const void *data, uint64_t bytes);
    bool is_hollow; /* copies, sums and guards do nothing */
    uint32_t next;  /* action; 0 at first */
    struct sv_program program;
};

/* Go on with a struct fake_run. Returns false while it waits. */
bool fake_run_advance(void *run);

#endif
