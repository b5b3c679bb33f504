/* Answering the questions of `shardvan status`. */
#include "ps/control/client/internal.h"

#include "ps/control/wire/wire.h"
#include "src/base/error.h"
#include "src/base/thread.h"

enum {
    MAX_ASKERS = 16 /* behind a report that hangs, the oldest have long given up */
};

struct sv_reporter {
    struct sv_connection *connection;
    const struct sv_control_events *events;
    void *context;
    pthread_t thread;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    json_t *askers;
    bool closing;
};

/* Without a report, it shows that this process runs. */
static void answer(struct sv_connection *connection, const char *asker, json_t *report)
{
    sv_connection_tell(connection,
                       json_pack("{ss ss sO*}", "type", "report", "for", asker, "report", report));
}

static void *run(void *argument)
{
    struct sv_reporter *reporter = argument;
    for (;;) {
        pthread_mutex_lock(&reporter->lock);
        while (!reporter->closing && json_array_size(reporter->askers) == 0)
            pthread_cond_wait(&reporter->changed, &reporter->lock);
        bool closing = reporter->closing;
        json_t *askers = closing ? NULL : json_deep_copy(reporter->askers);
        json_array_clear(reporter->askers);
        pthread_mutex_unlock(&reporter->lock);
        if (closing)
            return NULL;

        json_t *report = json_object();
        if (report != NULL && reporter->events->report != NULL)
            reporter->events->report(reporter->context, report);
        for (size_t i = 0; i < json_array_size(askers); i++)
            answer(reporter->connection, json_string_value(json_array_get(askers, i)), report);
        json_decref(report);
        json_decref(askers);
    }
}

static void reporter_free(struct sv_reporter *reporter)
{
    json_decref(reporter->askers);
    pthread_cond_destroy(&reporter->changed);
    pthread_mutex_destroy(&reporter->lock);
    free(reporter);
}

static struct sv_reporter *start(struct sv_connection *connection,
                                 const struct sv_control_events *events, void *context)
{
    struct sv_reporter *reporter = malloc(sizeof(*reporter));
    if (reporter == NULL)
        return NULL;
    *reporter = (struct sv_reporter){
        .connection = connection, .events = events, .context = context, .askers = json_array()
    };
    pthread_mutex_init(&reporter->lock, NULL);
    sv_cond_init(&reporter->changed);
    if (reporter->askers != NULL &&
        sv_thread_start(&reporter->thread, "sv-reporter", run, reporter) == SV_OK)
        return reporter;
    reporter_free(reporter);
    return NULL;
}

void sv_reporter_ask(struct sv_reporter **reporter_p, struct sv_connection *connection,
                     const struct sv_control_events *events, void *context, const json_t *question)
{
    const char *asker = sv_wire_string(question, "for");
    answer(connection, asker, NULL);
    if (*reporter_p == NULL)
        *reporter_p = start(connection, events, context);
    struct sv_reporter *reporter = *reporter_p;
    if (reporter == NULL)
        return;
    pthread_mutex_lock(&reporter->lock);
    if (json_array_size(reporter->askers) == MAX_ASKERS)
        json_array_remove(reporter->askers, 0);
    json_array_append_new(reporter->askers, json_string(asker));
    pthread_cond_signal(&reporter->changed);
    pthread_mutex_unlock(&reporter->lock);
}

void sv_reporter_close(struct sv_reporter *reporter)
{
    if (reporter == NULL)
        return;
    pthread_mutex_lock(&reporter->lock);
    reporter->closing = true;
    pthread_cond_signal(&reporter->changed);
    pthread_mutex_unlock(&reporter->lock);
    pthread_join(reporter->thread, NULL);
    reporter_free(reporter);
}
