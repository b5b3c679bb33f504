/* The records that workers and servers exchange, in the byte order of the hosts.
 *
 * A worker's request (post, pin, commit, recall, errand, delete) carries a request id, and gets
 * exactly one answer with that request id. From the answer on, the server leaves the request's
 * buffers alone.
 *
 * When a link breaks, both ends drop all that was on it, and the worker opens one more. It begins
 * that with RESUME, and with a FORGO for each set that it has pushed to, since it cannot know which
 * of its posts have arrived. So every writer's count of rounds stays in step.
 *
 * When a process is restarted, or the workers recover, the scheduler begins an epoch. Workers enter
 * it at a barrier, and count the rounds of every context from its first number. A process's
 * incarnation is the epoch that it joined in. A link begins with that incarnation, so one of an
 * earlier incarnation is refused, and a round of an earlier epoch fails if it needs the process. */
#ifndef SV_PS_PEER_PROTOCOL_H
#define SV_PS_PEER_PROTOCOL_H

#include "ps/control/client/client.h"
#include "src/base/optimizer.h"
#include "src/layout/layout.h"
#include "transport/transport.h"

/* Payloads up to this size ride inside posts and answers, which saves two round trips. */
#define SV_INLINE_BYTES (4 * SV_KIB)

/* Far more than a job can take, and such that a version's digits show both its parts. */
#define SV_EPOCH_ROUNDS UINT64_C(1000000000000)

static inline uint64_t sv_epoch_of(uint64_t round)
{
    return round / SV_EPOCH_ROUNDS;
}

enum sv_record_type {
    /* Worker to server */
    SV_RECORD_DECLARE = SV_FIRST_RECORD_TYPE, /* sv_declare_record */
    SV_RECORD_POST,                           /* sv_post_record */
    SV_RECORD_PIN,    /* a note: once there is a version above round.number, answer with the newest,
                         and keep it and later ones. round.block is 1 for a pull */
    SV_RECORD_UNPIN,  /* a note with the pin's request id */
    SV_RECORD_COMMIT, /* a note: every server has all of that version; here, round.block blocks */
    SV_RECORD_CANCEL, /* a note and a fault: answer this request id soon */
    SV_RECORD_ABANDON, /* a note and a fault, in place of a post that will never come */
    SV_RECORD_EXPLAIN, /* a note: why does this round wait? Also sent to a host's leader */
    SV_RECORD_HELLO, /* a note that begins a first link; round.number is the worker's incarnation */
    SV_RECORD_RESUME,  /* the same for a later link; its request id rises, round.block says whether
                          it is  recovering, and the old link's fault follows */
    SV_RECORD_FORGO,   /* a note: no posts will come up to round.number; round.block is the last
                          version that this writer began to commit */
    SV_RECORD_RECOVER, /* a note and a fault: no posts will come in the epochs before round.number
                        */
    SV_RECORD_RECALL,  /* a note: round.number is whole everywhere; answer with the newest version,
                          and an sv_progress */
    SV_RECORD_ERRAND,  /* sv_errand_record */
    SV_RECORD_DELETE,  /* a note: every worker has deleted round.context. The scheduler says so too,
                          but this is answered, so a delete ends with the memory free */
    /* Server to worker */
    SV_RECORD_RESUMED,     /* the note of the RESUME */
    SV_RECORD_ANSWER,      /* sv_answer_record */
    SV_RECORD_EXPLANATION, /* a note with the question's request id, and a fault */
    SV_RECORD_PROGRESS,    /* an empty note: a save or load has advanced */
    /* Between a host's workers and their leader, as sv_step_record */
    SV_RECORD_VOTE,  /* I am ready for this call */
    SV_RECORD_GO,    /* all are; issue it now */
    SV_RECORD_QUIT,  /* with a fault: give this round up; I vote no more in it */
    SV_RECORD_ABORT, /* with a fault: no more calls will come for it */
    SV_RECORD_BREAK, /* with a fault, either way: nor for any round of that team */
    SV_RECORD_LOST,  /* with a fault: nor of any team that has one of these members */
    /* Between the members of a team in host memory */
    SV_RECORD_PART,   /* sv_part_record */
    SV_RECORD_TAKEN,  /* sv_team_id: I have read the parts of the next call */
    SV_RECORD_HALTED, /* sv_team_id: it is broken, and I read no more */
    /* Of channels: exchange/records.h */
    SV_RECORD_ASK,
    SV_RECORD_OFFER,
    SV_RECORD_LETTER,
    SV_RECORD_END,
};

/* A context is a sequence of rounds with fixed writers: those of a tensor, of a group, or of one
 * pair within a group. A set is a context too, which has the versions of its tensors. So is each
 * part of a tensor's optimizer state, which has no versions. */
struct sv_round_id {
    uint64_t context, number, block;
};

/* A pair's context is a hash with this bit. Any other has the id of its tensor, set or group in its
 * low bits. */
#define SV_PAIR_BIT (UINT64_C(1) << 63)

/* That id, or 0 for a pair. */
static inline uint64_t sv_claim_of(uint64_t context)
{
    return context & SV_PAIR_BIT ? 0 : context & SV_MAX_CLAIM_ID;
}

struct sv_note {
    uint64_t request_id;
    struct sv_round_id round;
};

/* Precedes a context's first request on a link. The name follows the writers. */
struct sv_declare_record {
    uint64_t context;
    uint64_t set;         /* has its versions: itself, or one that was declared before */
    uint64_t group;       /* of a pair; else 0 */
    uint64_t lane;        /* rounds of different lanes do not wait for each other */
    uint64_t shard_bytes; /* what one version has on this server */
    uint64_t lease_ms;
    uint64_t owner;       /* the tensor, declared before, whose state it is a part of; else 0 */
    struct sv_rule rule;  /* a tensor's optimizer; each post has its numbers */
    uint32_t part, dtype; /* the dtype is a tensor's or a part's */
    uint32_t keep, world, name_bytes;
    uint32_t writer_count; /* 0 for all of the job's workers */
    int32_t writers[];     /* ranks within the world, rising */
};

/* A box of the tensor, and where it lies in a worker's memory. */
struct sv_piece {
    struct sv_box box;
    uint64_t offset, strides[SV_MAX_AXES]; /* in bytes */
    uint32_t terms;     /* how many writers' values an input holds; 0 for an output */
    uint32_t order;     /* inputs are combined from the lowest up */
    uint32_t dtype;     /* as it lies there */
    uint32_t is_inline; /* offset is into the post's or the answer's payload, and key is unused */
    struct sv_key key;
};

/* The round descriptor: one worker's part in one block of one round. */
struct sv_post_record {
    uint64_t request_id;
    struct sv_round_id round; /* number is the version, for a pull */
    struct sv_shape shape;
    struct sv_range range; /* the block */
    uint64_t shard_offset; /* of the block within a stored version, in bytes */
    uint64_t agreement;    /* on the layout or the collective; text says it in words */
    char text[SV_LAYOUT_TEXT_BYTES];
    uint32_t action, op, dtype, piece_count;
    uint32_t is_bulk;      /* its call has more bytes than caches hold */
    uint32_t is_committed; /* a pull's version is, on some server, and so is whole on this one; or
                              its state has been stepped */
    uint64_t terms;        /* that each element must have, unless the op is a copy */
    uint64_t set_size;     /* the tensors that are published with it, itself included; else 0 */
    uint64_t set_steps;    /* a hash of their steps and numbers */
    uint64_t step;         /* of the optimizer, from 1, if the input is a gradient; else 0 */
    struct sv_hyper hyper; /* for that step */
    uint32_t in_bytes, out_bytes; /* of the payload behind the pieces, and of the answer's */
    struct sv_piece pieces[];
};

/* A fault follows if it failed; else the payload. */
struct sv_answer_record {
    uint64_t request_id, failed;
    uint64_t version; /* for a pin */
    uint64_t taken_bytes, given_bytes;
};

/* The optimizer's last step, as of one version of a tensor. */
struct sv_progress {
    uint64_t steps;
    struct sv_hyper hyper;
};

enum sv_errand_kind {
    SV_ERRAND_SAVE,   /* write a shard; the answer's payload is its receipt, as JSON */
    SV_ERRAND_STAGE,  /* read these tensors into memory of their own */
    SV_ERRAND_ADOPT,  /* put what was staged in place */
    SV_ERRAND_DROP,   /* forget what was staged, as any other errand does too */
    SV_ERRAND_CHECK,  /* read and check these saved tensors, and keep nothing */
    SV_ERRAND_REPORT, /* send every worker a PROGRESS; it has no strings, and gets no answer */
};

#define SV_NO_BLOCK UINT32_MAX

/* A tensor that the server has blocks of; or with SV_NO_BLOCK a set, for its version alone. A
 * check has only first_block, saved_elements and name_offset. */
struct sv_errand_entry {
    uint64_t context, version;
    struct sv_shape shape;
    struct sv_progress progress;
    uint32_t first_block;
    uint32_t has_state;             /* in the checkpoint */
    uint64_t first, saved_elements; /* where it begins in the saved tensor, and that one's size */
    uint64_t name_offset;           /* of the saved tensor's name, in the record's strings */
};

/* A server's share of a save or load, from the first worker. Strings follow, each with its zero
 * byte; the first is the folder's path. A server runs its errands one at a time, in order. */
struct sv_errand_record {
    uint64_t request_id, generation;
    uint32_t kind, entry_count;
    uint32_t window, windows; /* which call of how many this is; see sv_windows */
    uint64_t report_ms;       /* how often the server sends a PROGRESS while it advances */
    struct sv_errand_entry entries[];
};

enum sv_phase {
    SV_PHASE_SCATTER,
    SV_PHASE_GATHER,
    SV_PHASE_COUNT,
};

/* Those of a host's workers that reduce together, each a bit by its index on the host. */
struct sv_team_id {
    uint64_t owner; /* the context of a group that has its own communicator; else 0 */
    uint64_t members;
    uint64_t on_gpu;
};

/* Where the receiver finds what it needs from the sender for the team's next call. */
struct sv_part_record {
    struct sv_team_id team;
    uint64_t offset, dtype;
    struct sv_key key;
};

/* The next call of one phase of a round. Each phase takes the round's blocks in order. */
struct sv_step_record {
    struct sv_round_id round; /* block is 0 */
    struct sv_team_id team;
    uint64_t agreement;
    uint8_t op, scatter_dtype;
    uint8_t gathers, gather_dtype;
    uint8_t phase;
    uint8_t is_last;   /* of the whole round */
    uint8_t has_voted; /* in a QUIT */
    uint8_t reserved;
};

/* An error on the wire: the blamed peers, then the text. */
struct sv_fault {
    int32_t status;
    uint32_t blamed_count;
    sv_peer_id blamed[];
};

/* Queue a record of head, followed by the last error as a fault. */
void sv_fault_send(struct sv_link *link, uint32_t type, const void *head, size_t head_bytes);

/* Make the fault that follows a record's head the last error, and return its status. */
int sv_fault_raise(const void *record, size_t record_bytes, size_t head_bytes);

/* The last error as a fault of *bytes_p, to be freed with free(); NULL without memory. */
struct sv_fault *sv_fault_keep(size_t *bytes_p);

/* Whether a name can be opened; what is such as "set" or "channel". */
int sv_name_check(const char *name, const char *what);

/* A tensor's name must also be UTF-8, since checkpoints hold it in JSON. */
int sv_tensor_name_check(const char *name);

/* SV_EINVAL, for a worker that uses a tensor, set or group that the scheduler has dropped. */
int sv_fail_deleted(sv_peer_id user);

/* SV_EPROTO, for a record that makes no sense. */
int sv_record_refuse(uint32_t type, size_t bytes);

#endif
