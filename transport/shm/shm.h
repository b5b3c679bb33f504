/* What the shm van's files share.
 *
 * Messages go through a pair of rings. A Unix socket beside them carries the handshake, the
 * descriptors of shared memory and a doorbell for a peer that sleeps, and its closing tells of the
 * peer's death. Nothing has a name in the file system, so a crash leaves nothing behind. */
#ifndef SV_TRANSPORT_SHM_SHM_H
#define SV_TRANSPORT_SHM_SHM_H

#include "src/base/dict.h"
#include "transport/events.h"
#include "transport/listener.h"
#include "transport/shm/ring.h"

enum sv_shm_packet_type {
    SV_SHM_HANDSHAKE,
    SV_SHM_REPLY, /* with the rings' descriptor, if the link is accepted */
    SV_SHM_DOORBELL,
    SV_SHM_SHARE,  /* with a slab's descriptor */
    SV_SHM_RECALL, /* that memory is gone; unmap it */
    SV_SHM_MAPPED, /* the sender has mapped that GPU memory */
    SV_SHM_STEP,   /* with the descriptor of the next step of that GPU memory */
};

struct sv_shm_packet {
    uint64_t type;
    uint64_t id, bytes;
    union {
        uint8_t handshake[SV_VAN_HANDSHAKE_BYTES];
        uint64_t step_bytes;
    };
};

#define SV_SHM_GPU_ID_BIT (UINT64_C(1) << 63) /* keeps export ids apart from region ids */

struct sv_shm_key {
    uint64_t id; /* of the slab or export; in one process, the index of the GPU */
    union {
        uint64_t offset; /* of the region within it */
        char *address;   /* in one process */
    };
    uint8_t handle[SV_GPU_IPC_BYTES];
};
_Static_assert(sizeof(struct sv_shm_key) <= SV_VAN_KEY_BYTES, "the key fits");

/* A link only ever goes to a later state. */
enum sv_shm_state {
    SV_SHM_ACCEPTING, /* its handshake is being checked */
    SV_SHM_AWAITING_REPLY,
    SV_SHM_UP,
    SV_SHM_DOWN,
};

struct sv_shm_link {
    struct sv_van_link base;
    enum sv_shm_state state;
    int socket;
    bool same_process;
    bool blocked; /* a send found the ring full */
    struct sv_shm_ring *rings, *in, *out;
    struct sv_dict loans;    /* by id: this side's memory that the peer has been given */
    struct sv_dict mappings; /* by id: the peer's memory that this side has been given */
    struct sv_shm_link *prev, *next;
};

struct sv_shm_van {
    struct sv_van base;
    struct sv_van_config config;
    struct sv_listener *listener;
    bool armed;
    unsigned passes;
    struct sv_shm_link *links;
    struct sv_shm_mapping *orphans; /* to be unmapped once that is safe */
    struct sv_dict exports;         /* GPU memory that has been offered */
    uint64_t last_export_id;
};

static inline struct sv_shm_van *sv_shm_van_of(const struct sv_shm_link *link)
{
    return (struct sv_shm_van *)link->base.van;
}

/* socket.c. fd is -1 for none, also if this process has no room for another descriptor.
 * Receiving gives SV_EAGAIN when there is no packet. */
int sv_shm_packet_send(int socket, const struct sv_shm_packet *packet, int fd);
int sv_shm_packet_receive(int socket, struct sv_shm_packet *packet, int *fd_p);
/* Whether so many packets are unread that those which can wait should leave room for the others. */
bool sv_shm_is_backlogged(int socket);
int sv_shm_listen(char *address, int *socket_p);
int sv_shm_connect(const char *address, int *socket_p);
bool sv_shm_same_process(int socket);
/* Map the start of a peer's file. */
int sv_shm_map_file(int memfd, uint64_t bytes, void **base_p);

/* lending.c */
bool sv_shm_offer(struct sv_van_link *link, struct sv_region *region, struct sv_key *key);
void sv_shm_forget(struct sv_van *van, struct sv_region *region);
bool sv_shm_peer_maps(struct sv_van_link *link, const struct sv_region *region);
void sv_shm_note_mapped(struct sv_shm_link *link, uint64_t id); /* the peer has said so */
/* Recall the GPU memory that the program has freed. Returns whether it may yet free more. */
bool sv_shm_tidy_exports(struct sv_shm_van *van);
void sv_shm_drop_exports(struct sv_shm_van *van);

/* mapping.c */
char *sv_shm_map(struct sv_van_link *link, const struct sv_key *key, bool pin);
uint64_t *sv_shm_mapping_holds(struct sv_van_link *link, const struct sv_key *key);
void sv_shm_tidy(struct sv_van *van);
/* Take the waiting packets of a link that is up. Returns SV_EAGAIN once there are no more. */
int sv_shm_take_packets(struct sv_shm_link *link);
void sv_shm_drop_mappings(struct sv_shm_link *link);
void sv_shm_drop_memory(struct sv_shm_van *van); /* as it closes */

#endif
