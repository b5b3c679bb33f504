/* A channel's commands: numbered, and used again, so that a steady exchange allocates nothing. */
#include <stdlib.h>

#include "ps/channel/internal.h"

int sv_command_take(struct sv_channel *channel, struct sv_command **command_p)
{
    struct sv_command *command = channel->spare_commands;
    if (command != NULL) {
        channel->spare_commands = command->next;
        *command_p = command;
        return SV_OK;
    }
    command =
        calloc(1, sizeof(*command) + (size_t)channel->peer_count * sizeof(command->messages[0]));
    struct sv_command **entry =
        command != NULL ? sv_buffer_grow(&channel->commands, sizeof(void *)) : NULL;
    if (entry == NULL) {
        free(command);
        return sv_fail_memory();
    }
    command->number = (uint32_t)(sv_buffer_bytes(&channel->commands) / sizeof(void *));
    *command_p = *entry = command;
    return SV_OK;
}

struct sv_command *sv_command_find(const struct sv_channel *channel, uint32_t number)
{
    return ((struct sv_command **)(void *)sv_buffer_data(&channel->commands))[number - 1];
}

static void empty(struct sv_buffer *buffer)
{
    sv_buffer_consume(buffer, sv_buffer_bytes(buffer));
}

void sv_command_spare(struct sv_channel *channel, struct sv_command *command)
{
    for (int i = command->first; i <= command->last; i++) {
        struct sv_message *message = &command->messages[i];
        empty(&message->sends);
        empty(&message->recvs);
        message->bytes = message->padded_bytes = 0;
    }
    empty(&command->copies);
    LL_PREPEND(channel->spare_commands, command);
}

/* Host memory needs one command. A stream needs one more for each that it is behind its program. */
int sv_commands_reserve(struct sv_channel *channel)
{
    struct sv_command *command;
    int status = sv_command_take(channel, &command);
    if (status != SV_OK)
        return status;
    size_t most = SV_MAX_PARCELS;
    status = sv_buffer_reserve(&command->copies,
                               (size_t)channel->peer_count * most * sizeof(struct sv_listed_copy));
    for (int i = 0; i < channel->peer_count && status == SV_OK; i++) {
        status =
            sv_buffer_reserve(&command->messages[i].sends, most * sizeof(struct sv_send_buffer));
        if (status == SV_OK && !channel->is_server)
            status = sv_buffer_reserve(&command->messages[i].recvs,
                                       most * sizeof(struct sv_recv_buffer));
    }
    sv_command_spare(channel, command);
    return status;
}

void sv_commands_free(struct sv_channel *channel)
{
    for (size_t count = sv_buffer_bytes(&channel->commands) / sizeof(void *); count > 0; count--) {
        struct sv_command *command = sv_command_find(channel, (uint32_t)count);
        for (int i = 0; i < channel->peer_count; i++) {
            sv_buffer_free(&command->messages[i].sends);
            sv_buffer_free(&command->messages[i].recvs);
        }
        sv_buffer_free(&command->copies);
        free(command);
    }
    sv_buffer_free(&channel->commands);
}
