/* The sockets at which a process of the test's own job listens, from /proc. */
#ifndef SV_TESTS_NODE_LISTENERS_H
#define SV_TESTS_NODE_LISTENERS_H

#include <netinet/in.h>
#include <sys/un.h>

struct listener {
    union {
        struct sockaddr any;
        struct sockaddr_in inet;
        struct sockaddr_un local;
    };
    socklen_t bytes;
};

/* Its IPv4 and abstract Unix ones. Returns how many there are. */
int listeners_find(pid_t pid, struct listener *listeners, int room);

int descriptors_count(pid_t pid);

#endif
