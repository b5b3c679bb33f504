/* The records that writers send to executors and relays, and the payloads of their answers. Every
 * member can be either; only a server stores.
 *
 * A sequence is a series of rounds with fixed writers: those of a tensor, of a group, or of one
 * pair within a group. A set is a sequence too, which has the versions of its tensors. So is each
 * part of a tensor's optimizer state, which has no versions. A version has the number of the round
 * that wrote it.
 *
 * A record that begins with request_id is a request, and gets exactly one answer. From then on the
 * server leaves the request's buffers alone. An answer that has no struct here has no payload. In
 * every record, the first field but for that id names the sequence. */
#ifndef SV_PS_STORE_RECORDS_H
#define SV_PS_STORE_RECORDS_H

#include "ps/exec/exec.h"
#include "ps/peer/peer.h"
#include "src/base/dict.h"
#include "src/base/optimizer.h"
#include "src/layout/layout.h"

/* Payloads up to this size ride inside records, which saves two round trips. */
#define SV_INLINE_BYTES (4 * SV_KIB)

/* A pair's sequence id is a hash with this bit. Any other has the id of its tensor, set or group in
 * its low bits. */
#define SV_PAIR_BIT (UINT64_C(1) << 63)

/* Members that disagree on a collective have different routes, and must meet in block 0 alone. So
 * the ids of its other blocks have this bit, and are salted with a hash of what was posted. */
#define SV_SALTED_BIT (UINT64_C(1) << 63)

/* The scheduler's id for the sequence's tensor, set or group; 0 for a pair. */
static inline uint64_t sv_claim_of(uint64_t sequence)
{
    return sequence & SV_PAIR_BIT ? 0 : sequence & SV_MAX_CLAIM_ID;
}

/* Why a worker cannot use a tensor, set or group that the scheduler has dropped; an SV_EINVAL. */
static inline const char *sv_deleted_text(sv_peer_id user)
{
    return sv_peer_world(user) == 0
               ? "it has been deleted"
               : "the job has deleted it, or has opened its name with other options; open it again";
}

/* The optimizer's last step, as of one version of a tensor. */
struct sv_progress {
    uint64_t steps;
    struct sv_hyper hyper;
};

/* DECLARE precedes a sequence's first request on a link. The name follows the writers. */
struct sv_declare_record {
    uint64_t sequence;
    uint64_t set;         /* the sequence that has its versions: itself, or one declared before */
    uint64_t group;       /* the group of a pair; else 0 */
    uint64_t inbox;       /* the same for a group's sends with one receiver and tag; else 0 */
    uint64_t lane;        /* lanes do not wait for each other; a group's is its own id */
    uint64_t shard_bytes; /* what one version has on this server */
    uint64_t lease_ms;
    uint64_t owner;       /* the tensor, declared before, whose state it is a part of; else 0 */
    struct sv_rule rule;  /* a tensor's optimizer; each post has its numbers */
    uint32_t part, dtype; /* the dtype is a tensor's or a part's */
    uint32_t keep, world, name_bytes;
    uint32_t writer_count; /* 0 for all of the job's workers */
    int32_t writers[];     /* ranks within the world, rising */
};

/* Whether a sequence has yet to be declared on the peer's link; after this call it counts as done.
 * `declared` is the sequence's, and its items are for free(). */
static inline bool sv_declaration_is_due(struct sv_dict *declared, const struct sv_peer *peer)
{
    uint64_t id = sv_peer_name(peer), mark = sv_peer_generation(peer) + 1;
    uint64_t *item = sv_dict_obtain(declared, &id, sizeof(id), 2 * sizeof(id));
    bool is_due = item == NULL || item[1] != mark; /* declaring twice does no harm */
    if (item != NULL)
        item[1] = mark;
    return is_due;
}

/* The stretch of a block's route that a record travels, and what the ranks in it are. */
enum sv_hop {
    SV_HOP_DIRECT,     /* the writers that the executor gathers; none if that is all of them */
    SV_HOP_TO_RELAY,   /* the team that the relay gathers; none in a pull */
    SV_HOP_BYPASS,     /* the same, but it has no pieces: its writer posts to the executor itself */
    SV_HOP_FROM_RELAY, /* the writers that it speaks for */
};

struct sv_path {
    uint32_t hop;
    uint32_t rank_count; /* they are of the sequence's world, and rising */
    sv_peer_id executor; /* that the relay posts to */
    int32_t wire_dtype;  /* that the relay rounds its sums to, or SV_UNSET */
};

static inline bool sv_path_ends_at_relay(const struct sv_path *path)
{
    return path->hop == SV_HOP_TO_RELAY || path->hop == SV_HOP_BYPASS;
}

/* What the ranks take in a record. */
static inline size_t sv_path_bytes(const struct sv_path *path)
{
    return sv_round_up(path->rank_count * sizeof(int32_t), sizeof(uint64_t));
}

/* POST: one worker's share in one block of one round. Its inputs' pieces come before its outputs'.
 * The path's ranks follow them, and then the inline inputs. */
struct sv_post_record {
    uint64_t request_id;
    struct sv_round_id round; /* for a pull, the round that wrote the version to read */
    struct sv_path path;
    struct sv_shape shape;
    struct sv_range range; /* the block's elements */
    uint64_t shard_offset; /* of the block within a stored version, in bytes */
    uint64_t agreement;    /* a hash of the layout or the collective; text says it in words */
    char text[SV_LAYOUT_TEXT_BYTES];
    uint32_t action, op, dtype, piece_count;
    uint16_t is_bulk; /* its call has more bytes than caches hold */
    uint16_t on_gpu;  /* its buffers are */
    /* What a pull reads is known to exist: some server has committed the version, or a step has
     * written the part of the state. */
    uint16_t is_committed;
    uint16_t is_placed; /* a send with no pieces, whose bytes have reached the receiver already */
    /* That each element must have, unless the op is a copy. In a pull through a relay, how many
     * readers are likely to ask for the same. */
    uint64_t terms;
    uint64_t set_size;            /* the tensors published with it, itself included; else 0 */
    uint64_t set_steps;           /* a hash of their steps and optimizers' numbers */
    uint64_t step;                /* of the optimizer, from 1, if the input is a gradient; else 0 */
    struct sv_hyper hyper;        /* for that step */
    uint32_t in_bytes, out_bytes; /* of the inline inputs, and of the answer's inline outputs */
    struct sv_piece pieces[];
};

static inline const int32_t *sv_post_ranks(const struct sv_post_record *record)
{
    return (const int32_t *)(record->pieces + record->piece_count);
}

/* Whether small payloads in host memory may ride inside the records to and from this peer. */
static inline bool sv_takes_inline(const struct sv_peer *peer)
{
    return sv_peer_info(peer)->gpu == NULL || sv_peer_role(sv_peer_name(peer)) == SV_ROLE_WORKER;
}

/* The inline outputs follow. A relay gives the executor's counts to one of the posts that it has
 * answered with them: its own, or the pull that made it fetch. */
struct sv_post_answer {
    uint64_t taken_bytes, given_bytes; /* read from the post's inputs, and written to its outputs */
};

/* ABANDON stands in for a post that will never come. An error follows the ranks, and says why.
 * PENDING says whose posts a relay has while it waits for others, so that timeouts spare them. */
struct sv_notice_record {
    struct sv_round_id round;
    struct sv_path path;
    int32_t ranks[];
};

/* FAILED follows a PENDING on its link if the round fails, since the relay has no request there
 * yet. An error follows, and says why. */
struct sv_failed_record {
    struct sv_round_id round;
};

/* COMMIT: every server has answered all of this writer's posts of a version. */
struct sv_commit_record {
    uint64_t request_id;
    uint64_t set; /* or the part of an optimizer's state that has been assigned */
    uint64_t version;
    uint64_t block_count; /* of the version, on this server */
};

/* PIN is answered once the set has a version newer than `above`. The server then keeps the newest
 * one and all later ones, until the request's id is cancelled. */
struct sv_pin_record {
    uint64_t request_id;
    uint64_t set;
    uint64_t above;
    uint64_t is_for_pull; /* so a server that has lost the set in a restart fails it at once */
};

struct sv_pin_answer {
    uint64_t version; /* the oldest that is kept */
};

/* FORGO follows a new link's HELLO, once for each set that the writer has pushed to: it cannot
 * know which of its posts have arrived. So every writer's count of rounds stays in step. */
struct sv_forgo_record {
    uint64_t set;
    uint64_t last_round; /* no more posts will come for this round, or for earlier ones */
    uint64_t last_whole; /* the last version that the writer has begun to commit */
};

/* RECALL asks what the server holds of a sequence, for a writer that recovers. */
struct sv_recall_record {
    uint64_t request_id;
    uint64_t sequence;
    uint64_t last_whole; /* a version that every server has all of, and that may be committed */
};

struct sv_recall_answer {
    uint64_t version; /* the newest; for a part of a state, the round that last assigned it */
    struct sv_progress progress;
};

/* DELETE: every worker has deleted the sequence. The scheduler says so too, but this is answered,
 * so that a delete ends with the memory free. */
struct sv_delete_record {
    uint64_t request_id;
    uint64_t sequence;
};

#endif
