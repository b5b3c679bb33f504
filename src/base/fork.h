/* Descriptors that are closed in a forked child.
 *
 * A child that does not exec, such as a data loader's worker, would keep its parent's connections,
 * ports and locks alive after the parent's death. Linux has no flag for this, so a fork handler
 * closes them. Threads: any. */
#ifndef SV_BASE_FORK_H
#define SV_BASE_FORK_H

#include <stdbool.h>

/* As socket and accept. The socket does not block, and is closed on exec and in a forked child. */
int sv_private_socket(int family, int type);
int sv_private_accept(int listener);

/* Have fd closed in forked children, as long as it stands for the file that it does now. */
void sv_fork_exclude(int fd);

/* The same for a descriptor that another thread may have closed, if is_ours confirms it. */
void sv_fork_exclude_if(int fd, bool (*is_ours)(int fd, const void *context), const void *context);

/* Undo that before closing a file that the program might open too. Sockets do not need this. */
void sv_fork_include(int fd);

#endif
