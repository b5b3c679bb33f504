/* Saves and loads by a whole job, for the tests that run one. */
#ifndef SV_TESTS_CHECKPOINT_SAVES_H
#define SV_TESTS_CHECKPOINT_SAVES_H

#include "tests/checkpoint/rig.h"
#include "tests/support/learner.h"

/* The arguments name the van, and may add "gpu" for servers that have one. Returns false, having
 * said why, if this machine cannot run that. */
bool choose_servers(int argc, char **argv);

/* The van is shm and the servers have no GPU. A test that depends on neither runs only then. */
bool is_plainest_job(void);

void run_job(int workers, int servers, void (*work)(struct worker *));

struct sv_task *start_checkpoint(struct worker *worker, bool loads, const char *folder,
                                 const char *prefix, const char *metadata);

/* Of all tensors, and to the end. */
int save(struct worker *worker, const char *folder);
int load(struct worker *worker, const char *folder);

/* The learners, after that many steps. */
struct learner *trained(struct worker *worker, int steps);

/* Damage the first file that matches. Every worker calls this, and worker 0 does it. */
void spoil(struct worker *worker, const char *pattern, void (*how)(const char *path));
void alter(const char *path);

#endif
