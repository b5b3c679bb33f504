/* The one round trip with which both ends of a link prove that they hold the job's secret.
 *
 * A listener's address carries a random salt. The handshake is a fresh nonce with a keyed hash
 * over it and that salt, so no other listener accepts it. The listener remembers the nonce, so it
 * accepts it only once. The reply is a keyed hash over the handshake. */
#ifndef SV_TRANSPORT_HANDSHAKE_H
#define SV_TRANSPORT_HANDSHAKE_H

#include "src/base/dict.h"
#include "transport/van.h"

#define SV_PROTOCOL_VERSION 10 /* of everything that a link carries */
#define SV_SALT_CHARS 32

/* What a transport needs to make and check handshakes. */
struct sv_auth {
    const uint8_t *job_key;
    char salt[SV_SALT_CHARS + 1];
    struct sv_dict nonces; /* those of the handshakes that it has accepted */
};

int sv_auth_open(struct sv_auth *auth, const uint8_t *job_key);

/* For the listener whose address has this salt. */
void sv_handshake_make(const struct sv_auth *auth, sv_peer_id self, const char *salt,
                       uint8_t *handshake);

/* Check a peer's handshake. It fills in the reply whether it accepts or not. */
int sv_handshake_check(struct sv_auth *auth, const uint8_t *handshake, uint8_t *reply,
                       sv_peer_id *peer_p);

int sv_handshake_check_reply(const struct sv_auth *auth, const uint8_t *handshake,
                             const uint8_t *reply);

#endif
