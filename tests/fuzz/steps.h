/* An input of fuzz_server. Its first 8 bytes say whether the van maps. Steps follow, each with its
 * record padded to 8 bytes. */
#ifndef SV_TESTS_FUZZ_STEPS_H
#define SV_TESTS_FUZZ_STEPS_H

#include <stdint.h>

#define STEP_PEERS 3 /* the job's two workers, and one that has attached */
#define STEP_CUT 255 /* in place of a type: the link breaks, and the next step makes another */

struct step {
    uint16_t peer, type;
    uint32_t bytes;
};

#endif
