/* The connections of the scheduler's socket: noting those that close, and bounding those that are
 * pending, which means that they have yet to prove the secret with a first message.
 *
 * ZeroMQ accepts without bound, spins once the process is out of descriptors, and has no call that
 * drops a connection. But it reports each one's descriptor, and closes it after a shutdown. */
#include <fcntl.h>
#include <linux/tcp.h>
#include <unistd.h>

#include "ps/control/scheduler/internal.h"

#define TALKING_MS 1000

struct pending {
    int fd;
    uint64_t number; /* tells it from a later connection with the same descriptor */
};

void sv_job_end_pending(struct sv_job *job, int fd)
{
    free(sv_dict_remove(&job->pending, &fd, sizeof(fd)));
}

/* Without memory, the connection is left to the handshake's time limit. */
static void note_accepted(struct sv_job *job, int fd)
{
    sv_job_end_pending(job, fd);
    struct pending *pending = sv_dict_obtain(&job->pending, &fd, sizeof(fd), sizeof(*pending));
    if (pending != NULL)
        pending->number = ++job->accepted;
}

void sv_job_read_events(struct sv_job *job)
{
    enum sv_socket_event event;
    for (int fd; (event = sv_socket_event(&job->socket, &fd)) != SV_SOCKET_QUIET;) {
        if (event == SV_SOCKET_ACCEPTED) {
            note_accepted(job, fd);
        } else if (event == SV_SOCKET_CLOSED) {
            sv_job_end_pending(job, fd);
            struct sv_job_member *member = sv_dict_remove(&job->members_by_fd, &fd, sizeof(fd));
            if (member != NULL)
                member->hung_up = job->hang_ups = true;
        } else if (event == SV_SOCKET_WRONG_KEY) {
            sv_log(&job->settings.log, job->refused ? SV_LOG_DEBUG : SV_LOG_WARN,
                   "refused a connection with the wrong secret");
            job->refused = true;
        }
    }
}

static bool is_talking(int fd)
{
    struct tcp_info info = { 0 };
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){ sizeof(info) });
    return info.tcpi_bytes_received > 0 && info.tcpi_last_data_recv < TALKING_MS;
}

/* The oldest, passing over a few that may be members in mid-handshake. */
static const struct pending *choose(const struct sv_job *job)
{
    uint64_t cursor = 0;
    for (int i = 0; i < SV_MAX_PENDING / 2; i++) {
        const struct pending *pending = sv_dict_next(&job->pending, &cursor);
        if (!is_talking(pending->fd))
            return pending;
    }
    return sv_dict_next(&job->pending, &(uint64_t){ 0 });
}

/* ZeroMQ's thread may close the descriptor at any time, and any thread may then get its number. It
 * reports that first, so a copy is of this connection if no such report has followed it. */
static void drop(struct sv_job *job, struct pending chosen)
{
    bool copied = dup3(chosen.fd, job->spare_fd, O_CLOEXEC) >= 0;
    sv_job_read_events(job);
    const struct pending *now = sv_dict_find(&job->pending, &chosen.fd, sizeof(chosen.fd));
    if (now != NULL && now->number == chosen.number) {
        if (copied)
            shutdown(job->spare_fd, SHUT_RDWR);
        sv_job_end_pending(job, chosen.fd);
    }
    dup3(job->wake_fd, job->spare_fd, O_CLOEXEC); /* closes the copy, and keeps its number */
}

void sv_job_thin_pending(struct sv_job *job)
{
    size_t places = SV_MAX_PENDING + (size_t)sv_world_vacancies(&job->own);
    const struct sv_world *group;
    SV_DICT_EACH(group, &job->forming)
        places += (size_t)sv_world_vacancies(group);
    /* Those that come meanwhile wait for the next turn, so that members are served in between. */
    for (size_t left = sv_dict_count(&job->pending);
         sv_min(left, sv_dict_count(&job->pending)) > places; left--)
        drop(job, *choose(job));
}
