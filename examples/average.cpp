/* A worker in C++: handles that free themselves, errors as exceptions, and an all-reduce.
 * Run it with: shardvan launch -w 4 -s 2 -- ./average */
#include <iostream>
#include <memory>
#include <shardvan.h>
#include <stdexcept>
#include <vector>

namespace
{

void check(int status)
{
    if (status != SV_OK)
        throw std::runtime_error(sv_last_error());
}

using Node = std::unique_ptr<sv_node, decltype(&sv_node_close)>;

Node join()
{
    sv_node_opts opts = SV_NODE_OPTS_INIT;
    opts.timeout_ms = 60000;
    sv_node *node = nullptr;
    check(sv_node_open(&opts, &node));
    return { node, sv_node_close };
}

void average(sv_group *group, std::vector<float> &values)
{
    sv_collective call = SV_COLLECTIVE_INIT;
    call.op = SV_OP_AVG;
    call.count = values.size();
    call.in = call.out = values.data();
    sv_task *task = nullptr;
    check(sv_group_post(group, &call, &task));
    check(sv_task_finish(task));
}

} // namespace

int main()
{
    try {
        Node node = join();
        sv_group *all = nullptr;
        check(sv_group_open(node.get(), nullptr, 0, &all));
        std::vector<float> values(10000, static_cast<float>(sv_group_index(all)));
        average(all, values);
        std::cout << "the mean rank is " << values.front() << '\n';
        float mean = static_cast<float>(sv_group_size(all) - 1) / 2;
        return values == std::vector<float>(values.size(), mean) ? 0 : 1;
    } catch (const std::runtime_error &error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
