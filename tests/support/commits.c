/* Holding back a round's commits. The program is linked with --wrap=sv_request_send. */
#include "tests/support/commits.h"

#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "ps/peer/peer.h"

__typeof__(sv_request_send) __real_sv_request_send, __wrap_sv_request_send;

static atomic_int allowed = SV_UNSET, seen, answered;

static void on_committed(struct sv_request *request, const struct sv_error *error,
                         const void *payload, size_t bytes)
{
    (void)request, (void)payload, (void)bytes;
    ck_assert_msg(error == NULL, "%s", error->text);
    answered++;
}

int __wrap_sv_request_send(struct sv_request *request, struct sv_peer *peer, uint32_t type,
                           const void *record, size_t bytes, size_t answer_bytes,
                           sv_request_done *done)
{
    if (type != SV_RECORD_COMMIT || allowed == SV_UNSET)
        return __real_sv_request_send(request, peer, type, record, bytes, answer_bytes, done);
    if (seen++ < allowed)
        return __real_sv_request_send(request, peer, type, record, bytes, answer_bytes,
                                      on_committed);
    return SV_OK;
}

void die_after_commits(struct worker *worker, const struct sv_item *item, int commits)
{
    allowed = commits;
    struct sv_task *task = job_post(worker, item);
    for (bool is_done = false; !is_done; usleep(1000)) {
        is_done = seen > 0 && answered == commits;
        ck_assert_int_eq(sv_task_test(task), SV_EAGAIN);
    }
    ck_assert_int_gt(seen, commits);
    raise(SIGKILL);
}
