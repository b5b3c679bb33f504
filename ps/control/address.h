/* The scheduler's address, and a member's own. */
#ifndef SV_PS_CONTROL_ADDRESS_H
#define SV_PS_CONTROL_ADDRESS_H

#include <netinet/in.h>

#include "src/base/settings.h"

#define SV_ADDRESS_BYTES (SV_SETTING_BYTES + 16)

struct sv_address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    };
    bool loopback;
    bool wildcard; /* it stands for this whole host, which others may know by another address */
    char numeric[SV_SETTING_BYTES]; /* the host alone */
    char text[SV_ADDRESS_BYTES];    /* "host:port" as the settings have it */
};

/* A name with several addresses gives its first IPv4 one, so that both ends pick the same. */
int sv_address_resolve(const struct sv_settings *settings, struct sv_address *address);

/* The same, for the scheduler to listen at. */
int sv_address_to_listen(const struct sv_settings *settings, struct sv_address *address);

/* Fill in all but the text, from an IPv4 or IPv6 address. */
int sv_address_set(struct sv_address *address, const struct sockaddr *given);

/* "host:port", with brackets around an IPv6 address. */
void sv_address_format(const char *host, unsigned port, char text[SV_ADDRESS_BYTES]);

/* Whether what listens there greets as ZeroMQ does. Blocks for a second at most. */
bool sv_address_has_zeromq(const struct sv_address *address);

#endif
