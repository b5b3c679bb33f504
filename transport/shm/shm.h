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
    SV_SHM_MAPPED, /* the sender has mapped that GPU allocation */
};

struct sv_shm_packet {
    uint64_t type;
    uint64_t id, bytes;
    uint8_t handshake[SV_VAN_HANDSHAKE_BYTES];
};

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
    struct sv_dict exports;         /* GPU allocations, by the driver's id */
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
int sv_shm_listen(char *address, int *socket_p);
int sv_shm_connect(const char *address, int *socket_p);
bool sv_shm_same_process(int socket);
/* Map the start of a peer's file. */
int sv_shm_map_file(int memfd, uint64_t bytes, void **base_p);

/* mapping.c */
bool sv_shm_offer(struct sv_van_link *link, struct sv_region *region, struct sv_key *key);
void sv_shm_forget(struct sv_van *van, struct sv_region *region);
char *sv_shm_map(struct sv_van_link *link, const struct sv_key *key, bool pin);
uint64_t *sv_shm_mapping_holds(struct sv_van_link *link, const struct sv_key *key);
bool sv_shm_peer_maps(struct sv_van_link *link, const struct sv_region *region);
void sv_shm_tidy(struct sv_van *van);
/* Take the waiting packets of a link that is up. Returns SV_EAGAIN once there are no more. */
int sv_shm_take_packets(struct sv_shm_link *link);
void sv_shm_drop_mappings(struct sv_shm_link *link);
void sv_shm_drop_memory(struct sv_shm_van *van); /* as it closes */

#endif
