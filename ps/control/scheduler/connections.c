/* Connections that have yet to prove the secret, which a first message does.
 *
 * ZeroMQ accepts without bound, spins once the process is out of descriptors, and has no call that
 * drops a connection. But it reports each one's descriptor, and closes it after a shutdown. */
#include <errno.h>
#include <fcntl.h>
#include <linux/tcp.h>
#include <unistd.h>

#include "ps/control/scheduler/internal.h"
#include "src/base/util.h"

#define TALKING_MS 1000

struct sv_guest {
    int fd;
    uint64_t number; /* which tells it from a later one with that descriptor */
    UT_hash_handle hh;
};

int sv_lobby_open(struct sv_lobby *lobby, int blank_fd)
{
    *lobby = (struct sv_lobby){ .blank_fd = blank_fd, .grip = fcntl(blank_fd, F_DUPFD_CLOEXEC, 1) };
    return lobby->grip > 0 ? SV_OK : sv_fail_errno(errno, "cannot copy a descriptor");
}

static struct sv_guest *find(const struct sv_lobby *lobby, int fd)
{
    struct sv_guest *guest;
    HASH_FIND_INT(lobby->guests, &fd, guest);
    return guest;
}

void sv_lobby_leave(struct sv_lobby *lobby, int fd)
{
    struct sv_guest *guest = find(lobby, fd);
    if (guest != NULL)
        HASH_DEL(lobby->guests, guest);
    free(guest);
}

/* Without memory, it is left to the handshake's time limit. */
void sv_lobby_enter(struct sv_lobby *lobby, int fd)
{
    sv_lobby_leave(lobby, fd);
    struct sv_guest *guest = malloc(sizeof(*guest));
    if (guest == NULL)
        return;
    *guest = (struct sv_guest){ .fd = fd, .number = ++lobby->entered };
    HASH_ADD_INT(lobby->guests, fd, guest);
    if (guest->hh.tbl == NULL)
        free(guest);
}

static bool is_talking(int fd)
{
    struct tcp_info info = { 0 };
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){ sizeof(info) });
    return info.tcpi_bytes_received > 0 && info.tcpi_last_data_recv < TALKING_MS;
}

/* The oldest, passing over a few that may be members in mid-handshake. */
static const struct sv_guest *choose(const struct sv_lobby *lobby)
{
    const struct sv_guest *guest = lobby->guests;
    for (int i = 0; i < SV_LOBBY_PLACES / 2 && guest != NULL; i++, guest = guest->hh.next)
        if (!is_talking(guest->fd))
            return guest;
    return lobby->guests;
}

/* ZeroMQ's thread may close the descriptor at any time, and any thread may then get its number. It
 * reports that first, so a copy is the guest's if no such report has come since it was made. */
static void drop(struct sv_job *job, int fd, uint64_t number)
{
    struct sv_lobby *lobby = &job->lobby;
    bool gripped = dup3(fd, lobby->grip, O_CLOEXEC) >= 0;
    sv_job_read_events(job);
    const struct sv_guest *guest = find(lobby, fd);
    if (guest != NULL && guest->number == number) {
        if (gripped)
            shutdown(lobby->grip, SHUT_RDWR);
        sv_lobby_leave(lobby, fd);
    }
    dup3(lobby->blank_fd, lobby->grip, O_CLOEXEC);
}

static size_t vacant_slots(const struct sv_world *world)
{
    return (size_t)(world->size[SV_ROLE_WORKER] - world->joined[SV_ROLE_WORKER]) +
           (size_t)(world->size[SV_ROLE_SERVER] - world->joined[SV_ROLE_SERVER]);
}

void sv_lobby_thin(struct sv_job *job)
{
    size_t places = SV_LOBBY_PLACES + vacant_slots(&job->own);
    for (const struct sv_world *world = job->forming; world != NULL; world = world->hh.next)
        places += vacant_slots(world);
    /* Those that come meanwhile wait for the next turn, so that members are served in between. */
    for (size_t left = HASH_COUNT(job->lobby.guests);
         sv_min(left, HASH_COUNT(job->lobby.guests)) > places; left--) {
        const struct sv_guest *guest = choose(&job->lobby);
        drop(job, guest->fd, guest->number);
    }
}

void sv_lobby_close(struct sv_lobby *lobby)
{
    struct sv_guest *guest = lobby->guests, *next;
    HASH_CLEAR(hh, lobby->guests);
    for (; guest != NULL; guest = next) {
        next = guest->hh.next;
        free(guest);
    }
    if (lobby->grip > 0)
        close(lobby->grip);
}
