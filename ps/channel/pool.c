/* A channel's orders: numbered, and used again, so that a steady exchange allocates nothing. */
#include <stdlib.h>

#include "ps/channel/channel.h"

int sv_order_take(struct sv_channel *channel, struct sv_order **order_p)
{
    struct sv_order *order = channel->spare_orders;
    if (order != NULL) {
        channel->spare_orders = order->next;
        *order_p = order;
        return SV_OK;
    }
    order = calloc(1, sizeof(*order) + (size_t)channel->partner_count * sizeof(order->letters[0]));
    struct sv_order **entry =
        order != NULL ? sv_buffer_grow(&channel->orders, sizeof(void *)) : NULL;
    if (entry == NULL) {
        free(order);
        return sv_fail_memory();
    }
    order->number = (uint32_t)(sv_buffer_bytes(&channel->orders) / sizeof(void *));
    *order_p = *entry = order;
    return SV_OK;
}

struct sv_order *sv_order_find(const struct sv_channel *channel, uint32_t number)
{
    return ((struct sv_order **)(void *)sv_buffer_data(&channel->orders))[number - 1];
}

static void empty(struct sv_buffer *buffer)
{
    sv_buffer_consume(buffer, sv_buffer_bytes(buffer));
}

void sv_order_spare(struct sv_channel *channel, struct sv_order *order)
{
    for (int i = order->first; i <= order->last; i++) {
        struct sv_letter *letter = &order->letters[i];
        empty(&letter->loads);
        empty(&letter->berths);
        letter->bytes = letter->padded_bytes = 0;
    }
    empty(&order->copies);
    LL_PREPEND(channel->spare_orders, order);
}

/* Host memory needs one order. A stream needs one more for each that it is behind its program. */
int sv_orders_reserve(struct sv_channel *channel)
{
    struct sv_order *order;
    int status = sv_order_take(channel, &order);
    if (status != SV_OK)
        return status;
    size_t most = SV_MAX_PARCELS;
    status = sv_buffer_reserve(&order->copies, (size_t)channel->partner_count * most *
                                                   sizeof(struct sv_listed_copy));
    for (int i = 0; i < channel->partner_count && status == SV_OK; i++) {
        status = sv_buffer_reserve(&order->letters[i].loads, most * sizeof(struct sv_load));
        if (status == SV_OK && !channel->is_server)
            status = sv_buffer_reserve(&order->letters[i].berths, most * sizeof(struct sv_berth));
    }
    sv_order_spare(channel, order);
    return status;
}

void sv_orders_free(struct sv_channel *channel)
{
    for (size_t count = sv_buffer_bytes(&channel->orders) / sizeof(void *); count > 0; count--) {
        struct sv_order *order = sv_order_find(channel, (uint32_t)count);
        for (int i = 0; i < channel->partner_count; i++) {
            sv_buffer_free(&order->letters[i].loads);
            sv_buffer_free(&order->letters[i].berths);
        }
        sv_buffer_free(&order->copies);
        free(order);
    }
    sv_buffer_free(&channel->orders);
}
