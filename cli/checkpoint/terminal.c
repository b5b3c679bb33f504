/* `shardvan checkpoint` and its terminal: messages, progress and Ctrl-C. */
#include <signal.h>
#include <unistd.h>

#include "cli/checkpoint/checkpoint.h"
#include "src/base/error.h"
#include "src/base/util.h"

#define REDRAW_NS (100 * SV_NS_PER_MS)

static struct {
    const char *doing; /* NULL without a terminal */
    uint64_t total, done, drawn_ns;
} progress;

static volatile sig_atomic_t deferred;

void sv_cli_checkpoint_say(const char *action, const struct sv_error *error)
{
    sv_cli_progress_clear();
    fprintf(stderr, "shardvan checkpoint %s: ", action);
    sv_cli_print_text(stderr, error->text);
    fputc('\n', stderr);
}

void sv_cli_progress_begin(const char *doing, uint64_t total_bytes)
{
    progress.doing = isatty(STDERR_FILENO) ? doing : NULL;
    progress.total = total_bytes;
    progress.done = 0;
}

void sv_cli_progress_clear(void)
{
    if (progress.drawn_ns != 0)
        fputs("\r\033[K", stderr);
    progress.drawn_ns = 0;
}

int sv_cli_progress_add(void *unused, uint64_t bytes)
{
    (void)unused;
    progress.done += bytes;
    if (progress.doing != NULL && sv_now_ns() - progress.drawn_ns >= REDRAW_NS) {
        char done[SV_CLI_SIZE_TEXT_BYTES], total[SV_CLI_SIZE_TEXT_BYTES];
        fprintf(stderr, "\r%s: %s of %s (%d%%)\033[K", progress.doing,
                sv_cli_size_text(progress.done, done), sv_cli_size_text(progress.total, total),
                (int)(100.0 * (double)progress.done / (double)sv_max(progress.total, 1)));
        progress.drawn_ns = sv_now_ns();
    }
    return deferred == 0 ? SV_OK : sv_fail(SV_ECANCELED, "interrupted");
}

static void defer(int number)
{
    deferred = number;
}

void sv_cli_signals_defer(void)
{
    static const int numbers[] = { SIGINT, SIGTERM, SIGHUP };
    /* A second signal acts at once. */
    struct sigaction action = { .sa_handler = defer, .sa_flags = SA_RESETHAND | SA_RESTART }, old;
    for (size_t i = 0; i < SV_COUNT_OF(numbers); i++)
        if (sigaction(numbers[i], NULL, &old) == 0 && old.sa_handler != SIG_IGN) /* nohup */
            sigaction(numbers[i], &action, NULL);
    signal(SIGXFSZ, SIG_IGN); /* the write fails instead */
}

void sv_cli_signals_deliver(void)
{
    if (deferred != 0)
        raise(deferred);
}
