/* The job's output: whole lines from many pipes, each behind its process's tag. */
#ifndef SV_CLI_LAUNCH_OUTPUT_H
#define SV_CLI_LAUNCH_OUTPUT_H

#include "src/base/error.h"

struct sv_tagger;

/* With room for this many pipes. */
int sv_tagger_open(size_t capacity, struct sv_tagger **tagger_p);

/* Make a pipe whose lines go to STDOUT_FILENO or STDERR_FILENO. The caller closes *write_fd_p. */
int sv_tagger_add(struct sv_tagger *tagger, const char *tag, int destination, int *write_fd_p);

/* Start copying, on a thread, once every pipe is added. If a write fails, the process gets
 * SIGPIPE. */
int sv_tagger_start(struct sv_tagger *tagger);

/* A line of the launcher's own, after what the pipes hold now. Never blocks. */
void sv_tagger_say(struct sv_tagger *tagger, const char *format, ...) SV_PRINTF(2);

/* Copy what is left, and free. Returns an error if any output was lost. */
int sv_tagger_close(struct sv_tagger *tagger);

#endif
