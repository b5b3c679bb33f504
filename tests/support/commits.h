/* A worker that dies between the commits of one round. */
#ifndef SV_TESTS_SUPPORT_COMMITS_H
#define SV_TESTS_SUPPORT_COMMITS_H

#include "tests/support/job.h"

/* Post the item, and die once every server has done its round and the first `commits` of them have
 * committed it. The tensor lies on more servers than that. */
void die_after_commits(struct worker *worker, const struct sv_item *item, int commits);

#endif
