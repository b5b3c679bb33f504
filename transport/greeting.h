/* The one round trip with which both ends of a link prove that they hold the job's secret.
 *
 * A listener's address carries a random salt. The greeting is a fresh nonce with a keyed hash
 * over it and that salt, so it opens no other door, and the listener remembers the nonce, so it
 * opens this one only once. The reply is a keyed hash over the greeting. */
#ifndef SV_TRANSPORT_GREETING_H
#define SV_TRANSPORT_GREETING_H

#include "src/base/dict.h"
#include "transport/van.h"

#define SV_PROTOCOL_VERSION 4 /* of everything that a link carries */
#define SV_SALT_CHARS 32

struct sv_doorman {
    const uint8_t *job_key;
    char salt[SV_SALT_CHARS + 1];
    struct sv_dict nonces; /* that have been accepted */
};

int sv_doorman_open(struct sv_doorman *doorman, const uint8_t *job_key);
void sv_doorman_close(struct sv_doorman *doorman);

/* salt is the listener's. */
void sv_greeting_make(const struct sv_doorman *doorman, sv_peer_id self, const char *salt,
                      uint8_t *greeting);

/* Fills in reply whether it accepts or not. */
int sv_greeting_check(struct sv_doorman *doorman, const uint8_t *greeting, uint8_t *reply,
                      sv_peer_id *peer_p);

int sv_greeting_check_reply(const struct sv_doorman *doorman, const uint8_t *greeting,
                            const uint8_t *reply);

#endif
