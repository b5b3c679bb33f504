/* Making and checking handshakes and their replies. */
#include "transport/handshake.h"

#include <sodium.h>
#include <string.h>

enum {
    MAGIC = 0x5653, /* also tells a peer of the other byte order */
    NONCE_BYTES = 16,
    HASH_BYTES = 32,
};

struct handshake {
    uint16_t magic, version;
    sv_peer_id peer;
    uint8_t nonce[NONCE_BYTES];
    uint8_t hash[HASH_BYTES];
};
_Static_assert(sizeof(struct handshake) == SV_VAN_HANDSHAKE_BYTES, "a handshake fills its space");

/* The subject is the listener's salt, or for a reply the handshake that it answers. Their lengths
 * differ, so a signature of one kind is never valid as the other. */
static void sign(const struct sv_auth *auth, const struct handshake *handshake, const void *subject,
                 size_t subject_bytes, uint8_t *hash)
{
    crypto_generichash_state state;
    crypto_generichash_init(&state, auth->job_key, SV_JOB_KEY_BYTES, HASH_BYTES);
    crypto_generichash_update(&state, (const uint8_t *)handshake, offsetof(struct handshake, hash));
    crypto_generichash_update(&state, subject, subject_bytes);
    crypto_generichash_final(&state, hash, HASH_BYTES);
}

static int verify(const struct sv_auth *auth, const struct handshake *handshake,
                  const void *subject, size_t subject_bytes)
{
    if (handshake->magic != MAGIC)
        return sv_fail(SV_EPROTO, "the other end is not shardvan");
    if (handshake->version != SV_PROTOCOL_VERSION)
        return sv_fail(SV_EPROTO,
                       "the other end speaks protocol %u and this one %u; run one release of "
                       "shardvan in the whole job",
                       handshake->version, SV_PROTOCOL_VERSION);
    uint8_t hash[HASH_BYTES];
    sign(auth, handshake, subject, subject_bytes, hash);
    if (crypto_verify_32(hash, handshake->hash) != 0)
        return sv_fail(SV_EAUTH, "the two ends do not share a secret; give every process of the "
                                 "job the same SHARDVAN_SECRET");
    return SV_OK;
}

int sv_auth_open(struct sv_auth *auth, const uint8_t *job_key)
{
    if (sodium_init() < 0)
        return sv_fail(SV_ESYSTEM, "libsodium cannot start");
    uint8_t salt[SV_SALT_CHARS / 2];
    randombytes_buf(salt, sizeof(salt));
    *auth = (struct sv_auth){ .job_key = job_key };
    sodium_bin2hex(auth->salt, sizeof(auth->salt), salt, sizeof(salt));
    return SV_OK;
}

void sv_handshake_make(const struct sv_auth *auth, sv_peer_id self, const char *salt,
                       uint8_t *handshake)
{
    struct handshake made = { .magic = MAGIC, .version = SV_PROTOCOL_VERSION, .peer = self };
    randombytes_buf(made.nonce, sizeof(made.nonce));
    sign(auth, &made, salt, SV_SALT_CHARS, made.hash);
    memcpy(handshake, &made, sizeof(made));
}

static int remember(struct sv_auth *auth, const uint8_t *nonce)
{
    if (sv_dict_find(&auth->nonces, nonce, NONCE_BYTES) != NULL)
        return sv_fail(SV_EAUTH, "its greeting has been used before");
    return sv_dict_obtain(&auth->nonces, nonce, NONCE_BYTES, NONCE_BYTES) != NULL ? SV_OK
                                                                                  : SV_ENOMEM;
}

int sv_handshake_check(struct sv_auth *auth, const uint8_t *handshake, uint8_t *reply,
                       sv_peer_id *peer_p)
{
    struct handshake given, answer = { .magic = MAGIC, .version = SV_PROTOCOL_VERSION };
    memcpy(&given, handshake, sizeof(given));
    int status = verify(auth, &given, auth->salt, SV_SALT_CHARS);
    if (status == SV_OK)
        status = remember(auth, given.nonce);
    if (status == SV_OK) {
        sign(auth, &answer, &given, sizeof(given), answer.hash);
        *peer_p = given.peer;
    }
    memcpy(reply, &answer, sizeof(answer));
    return status;
}

int sv_handshake_check_reply(const struct sv_auth *auth, const uint8_t *handshake,
                             const uint8_t *reply)
{
    struct handshake answer;
    memcpy(&answer, reply, sizeof(answer));
    return verify(auth, &answer, handshake, SV_VAN_HANDSHAKE_BYTES);
}
