/* One-sided reads and writes, and cutting their stripes into work requests. */
#include <string.h>

#include "transport/rdma/rdma.h"

/* One side of a transfer: where a byte of the payload lies, and how many follow it with no gap. */
struct place {
    uint64_t offset, bytes;
};

static struct place locate(const struct sv_rdma_op *op, uint64_t offset, uint64_t stride)
{
    uint64_t run_bytes = op->transfer->stripes.run_bytes;
    if (stride == run_bytes)
        return (struct place){ offset + op->at, op->end - op->at };
    uint64_t row = op->at / run_bytes, column = op->at % run_bytes;
    return (struct place){ offset + row * stride + column, run_bytes - column };
}

/* A request covers one stretch of the peer's memory, and as many local runs as the NIC allows. */
void sv_rdma_cut(const struct sv_rdma_limits *limits, struct sv_rdma_op *op,
                 struct ibv_send_wr *request)
{
    const struct sv_transfer *transfer = op->transfer;
    const struct sv_stripes *stripes = &transfer->stripes;
    const struct ibv_mr *mr = *sv_van_state(op->link->base.van, transfer->local);
    struct sv_rdma_key key;
    memcpy(&key, transfer->remote->van, sizeof(key));
    bool writing = op->kind == SV_RDMA_WRITE;

    struct place remote = locate(op, stripes->remote_offset, stripes->remote_stride);
    request->opcode = writing ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
    request->wr.rdma.remote_addr = key.address + remote.offset;
    request->wr.rdma.rkey = key.rkey;

    uint64_t begin = op->at;
    uint64_t end = begin + sv_min(remote.bytes, writing ? limits->write_bytes : limits->read_bytes);
    int most = (int)(writing ? limits->write_sges : limits->read_sges);
    for (request->num_sge = 0; request->num_sge < most && op->at < end; request->num_sge++) {
        struct place local = locate(op, stripes->local_offset, stripes->local_stride);
        uint32_t bytes = (uint32_t)sv_min(local.bytes, end - op->at);
        request->sg_list[request->num_sge] =
            (struct ibv_sge){ (uintptr_t)transfer->local->base + local.offset, bytes, mr->lkey };
        op->at += bytes;
    }
    /* Inline bytes are copied by the CPU. */
    if (writing && !transfer->local->on_gpu && op->at - begin <= limits->inline_bytes)
        request->send_flags |= IBV_SEND_INLINE;
}

int sv_rdma_transfer(struct sv_van_link *base, struct sv_transfer *transfer)
{
    struct sv_rdma_link *link = sv_rdma_link_of(base);
    if (link->state == SV_RDMA_DOWN)
        return sv_fail(SV_EPEERLOST, "the rdma link from %s to %s is down",
                       sv_rdma_van_of(link->base.van)->config.nic, link->peer);
    _Static_assert(sizeof(struct sv_rdma_op) <= SV_VAN_TRANSFER_BYTES, "an op fits its transfer");
    struct sv_rdma_op *op = (void *)transfer->van_room;
    *op = (struct sv_rdma_op){ .kind = transfer->write ? SV_RDMA_WRITE : SV_RDMA_READ,
                               .end = transfer->stripes.run_bytes * transfer->stripes.rows,
                               .link = link,
                               .transfer = transfer };
    sv_rdma_enqueue(link, op);
    return SV_OK;
}
