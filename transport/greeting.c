/* Greetings and replies. */
#include "transport/greeting.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAGIC = 0x5653, /* also tells a peer of the other byte order */
    NONCE_BYTES = 16,
    HASH_BYTES = 32,
};

struct greeting {
    uint16_t magic, version;
    sv_peer_id peer;
    uint8_t nonce[NONCE_BYTES];
    uint8_t hash[HASH_BYTES];
};
_Static_assert(sizeof(struct greeting) == SV_VAN_GREETING_BYTES, "a greeting fills its space");

/* The subject is a salt or a greeting. Their lengths differ, so neither passes for the other. */
static void sign(const struct sv_doorman *doorman, const struct greeting *greeting,
                 const void *subject, size_t subject_bytes, uint8_t *hash)
{
    crypto_generichash_state state;
    crypto_generichash_init(&state, doorman->job_key, SV_JOB_KEY_BYTES, HASH_BYTES);
    crypto_generichash_update(&state, (const uint8_t *)greeting, offsetof(struct greeting, hash));
    crypto_generichash_update(&state, subject, subject_bytes);
    crypto_generichash_final(&state, hash, HASH_BYTES);
}

static int verify(const struct sv_doorman *doorman, const struct greeting *greeting,
                  const void *subject, size_t subject_bytes)
{
    if (greeting->magic != MAGIC)
        return sv_fail(SV_EPROTO, "the other end is not shardvan");
    if (greeting->version != SV_PROTOCOL_VERSION)
        return sv_fail(SV_EPROTO,
                       "the other end speaks protocol %u and this one %u; run one release of "
                       "shardvan in the whole job",
                       greeting->version, SV_PROTOCOL_VERSION);
    uint8_t hash[HASH_BYTES];
    sign(doorman, greeting, subject, subject_bytes, hash);
    if (crypto_verify_32(hash, greeting->hash) != 0)
        return sv_fail(SV_EAUTH, "the two ends do not share a secret; give every process of the "
                                 "job the same SHARDVAN_SECRET");
    return SV_OK;
}

int sv_doorman_open(struct sv_doorman *doorman, const uint8_t *job_key)
{
    if (sodium_init() < 0)
        return sv_fail(SV_ESYSTEM, "libsodium cannot start");
    uint8_t salt[SV_SALT_CHARS / 2];
    randombytes_buf(salt, sizeof(salt));
    *doorman = (struct sv_doorman){ .job_key = job_key };
    sodium_bin2hex(doorman->salt, sizeof(doorman->salt), salt, sizeof(salt));
    return SV_OK;
}

void sv_doorman_close(struct sv_doorman *doorman)
{
    sv_dict_free(&doorman->nonces, free);
}

void sv_greeting_make(const struct sv_doorman *doorman, sv_peer_id self, const char *salt,
                      uint8_t *greeting)
{
    struct greeting made = { .magic = MAGIC, .version = SV_PROTOCOL_VERSION, .peer = self };
    randombytes_buf(made.nonce, sizeof(made.nonce));
    sign(doorman, &made, salt, SV_SALT_CHARS, made.hash);
    memcpy(greeting, &made, sizeof(made));
}

static int remember(struct sv_doorman *doorman, const uint8_t *nonce)
{
    if (sv_dict_find(&doorman->nonces, nonce, NONCE_BYTES) != NULL)
        return sv_fail(SV_EAUTH, "its greeting has been used before");
    void *copy = malloc(NONCE_BYTES);
    if (copy == NULL)
        return sv_fail_memory();
    int status = sv_dict_add(&doorman->nonces, copy, memcpy(copy, nonce, NONCE_BYTES), NONCE_BYTES);
    if (status != SV_OK)
        free(copy);
    return status;
}

int sv_greeting_check(struct sv_doorman *doorman, const uint8_t *greeting, uint8_t *reply,
                      sv_peer_id *peer_p)
{
    struct greeting given, answer = { .magic = MAGIC, .version = SV_PROTOCOL_VERSION };
    memcpy(&given, greeting, sizeof(given));
    int status = verify(doorman, &given, doorman->salt, SV_SALT_CHARS);
    if (status == SV_OK)
        status = remember(doorman, given.nonce);
    if (status == SV_OK) {
        sign(doorman, &answer, &given, sizeof(given), answer.hash);
        *peer_p = given.peer;
    }
    memcpy(reply, &answer, sizeof(answer));
    return status;
}

int sv_greeting_check_reply(const struct sv_doorman *doorman, const uint8_t *greeting,
                            const uint8_t *reply)
{
    struct greeting answer;
    memcpy(&answer, reply, sizeof(answer));
    return verify(doorman, &answer, greeting, SV_VAN_GREETING_BYTES);
}
