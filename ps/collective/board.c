/* A host's board: shared memory for its members' doorbells, reports and alarm.
 *
 * It is a System V segment that is marked for removal at once. Linux still lets others attach it by
 * its number, so no descriptor has to travel, and a crash leaves nothing behind. */
#include <errno.h>
#include <sodium.h>
#include <sys/shm.h>
#include <unistd.h>

#include "ps/collective/pipeline.h"

uint64_t sv_board_bytes(int seats)
{
    return sv_round_up(sizeof(struct sv_board) + (uint64_t)seats * sizeof(struct sv_seat),
                       (uint64_t)getpagesize());
}

static struct sv_board *attach(int id)
{
    void *base = shmat(id, NULL, 0);
    return (intptr_t)base != -1 ? base : NULL;
}

int sv_board_create(int seats, struct sv_board **board_p, struct sv_board_name *name)
{
    int id = shmget(IPC_PRIVATE, sv_board_bytes(seats), 0600);
    struct sv_board *board = *board_p = id >= 0 ? attach(id) : NULL;
    int status = board != NULL ? SV_OK
                               : sv_fail_errno(errno, "cannot make a System V shared memory "
                                                      "segment (see kernel.shmmni)");
    if (id >= 0)
        shmctl(id, IPC_RMID, NULL);
    if (board == NULL)
        return status;
    randombytes_buf(&board->cookie, sizeof(board->cookie));
    board->cookie |= 1;
    for (struct sv_seat *seat = board->seats; seat < board->seats + seats; seat++)
        for (int place = 0; place < seats; place++)
            sv_doorbell_open_slots(&seat->vacant[place]);
    *name = (struct sv_board_name){ id, board->cookie };
    return SV_OK;
}

/* In another container, the number may be that of somebody else's segment. */
struct sv_board *sv_board_attach(const struct sv_board_name *name)
{
    struct sv_board *board = name->cookie != 0 ? attach((int)name->id) : NULL;
    if (board != NULL && board->cookie == name->cookie)
        return board;
    sv_board_detach(board);
    return NULL;
}

void sv_board_detach(struct sv_board *board)
{
    if (board != NULL)
        shmdt(board);
}

bool sv_board_raise(struct sv_board *board, uint64_t call, struct sv_seat *seat,
                    const struct sv_error *why)
{
    uint64_t alarm = sv_board_read(&board->alarm);
    if (alarm != 0 && alarm < call)
        return false;
    if (seat != NULL && seat->raised == 0) {
        sv_error_copy(&seat->why_raised, why);
        /* One that comes second is likely to tell of the first's effect. */
        __atomic_store_n(&seat->raised, 2 * call + (alarm == call), __ATOMIC_RELEASE);
    }
    while (alarm == 0 || call < alarm)
        if (__atomic_compare_exchange_n(&board->alarm, &alarm, call, false, __ATOMIC_SEQ_CST,
                                        __ATOMIC_SEQ_CST))
            return true;
    return false;
}

const struct sv_error *sv_board_reason(const struct sv_board *board, int seats,
                                       struct sv_error *error)
{
    const struct sv_seat *first = NULL;
    for (const struct sv_seat *seat = board->seats; seat < board->seats + seats; seat++)
        if (sv_board_read(&seat->raised) != 0 && (first == NULL || seat->raised < first->raised))
            first = seat;
    if (first == NULL)
        return NULL;
    const struct sv_error *why = &first->why_raised;
    sv_error_init(error, sv_status_of_failure(why->status), "%.*s", SV_ERROR_TEXT_BYTES - 1,
                  why->text);
    for (uint32_t i = 0; i < sv_min(why->blamed_count, SV_ERROR_MAX_BLAMED); i++)
        sv_error_blame(error, why->blamed[i]);
    return error;
}

void sv_seat_release(struct sv_seat *seat)
{
    for (int place = 0; place < SV_MAX_HOST_WORKERS; place++) {
        sv_doorbell_fail(&seat->filled[place]);
        sv_doorbell_fail(&seat->vacant[place]);
    }
    for (int slot = 0; slot < SV_RING_SLOTS; slot++)
        sv_doorbell_fail(&seat->results[slot]);
}
