/* Making layouts, and asking what a worker holds. */
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>

#include "python/native/native.h"

namespace
{

using Sizes = std::vector<uint64_t>;
using Made = std::unique_ptr<Layout>;

/* length, placement, op, tensor axis, order, split and sizes */
using Axis = std::tuple<int, int, int, int, int, int, Sizes>;

/* start, shape, offset and strides */
using Box = std::tuple<Sizes, Sizes, uint64_t, std::optional<Sizes>>;

Made from_mesh(const std::vector<int> &ranks, const std::vector<Axis> &given)
{
    std::vector<struct sv_mesh_axis> axes;
    axes.reserve(given.size());
    for (const auto &[length, placement, op, tensor_axis, order, split, sizes] : given)
        axes.push_back({ sizeof(struct sv_mesh_axis), length, sv_placement(placement), sv_op(op),
                         tensor_axis, order, sv_split(split),
                         sizes.empty() ? nullptr : sizes.data() });
    double places = 1;
    for (const struct sv_mesh_axis &axis : axes)
        places *= axis.length;
    if (places != double(ranks.size()))
        throw Misuse("the shape of the mesh does not fit its ranks");
    Made made = std::make_unique<Layout>();
    check(sv_layout_mesh(ranks.data(), axes.data(), int(axes.size()), &made->layout));
    return made;
}

Made from_text(const char *text)
{
    Made made = std::make_unique<Layout>();
    check(sv_layout_parse(text, &made->layout));
    return made;
}

Made from_boxes(int axes, const std::vector<Box> &given, int op)
{
    std::vector<struct sv_layout_box> boxes;
    boxes.reserve(given.size());
    for (const auto &[start, shape, offset, strides] : given)
        boxes.push_back({ sizeof(struct sv_layout_box), start.data(), shape.data(), offset,
                          data_or_null(strides) });
    Made made = std::make_unique<Layout>();
    check(sv_layout_boxes(axes, boxes.data(), boxes.size(), sv_op(op), &made->layout));
    return made;
}

/* Flat layouts if there is an alignment, and else owned ones. */
std::vector<Made> for_list(const std::vector<int> &ranks, const Sizes &sizes,
                           std::optional<uint64_t> alignment)
{
    std::vector<struct sv_layout *> layouts(sizes.size());
    int count = int(ranks.size());
    check(alignment
              ? sv_layout_flat(ranks.data(), count, sizes.data(), sizes.size(), *alignment,
                               layouts.data())
              : sv_layout_owned(ranks.data(), count, sizes.data(), sizes.size(), layouts.data()));
    std::vector<Made> made;
    for (struct sv_layout *layout : layouts)
        made.emplace_back(std::make_unique<Layout>())->layout = layout;
    return made;
}

nb::tuple local_part(const Layout &self, const Sizes &shape, int rank)
{
    struct sv_local_part part = {};
    part.size = sizeof(part);
    check(sv_layout_local(self.layout, int(shape.size()), shape.data(), rank, &part));
    return nb::make_tuple(part.elements,
                          nb::tuple(nb::cast(Sizes(part.start, part.start + shape.size()))),
                          nb::tuple(nb::cast(Sizes(part.shape, part.shape + shape.size()))),
                          part.first, part.line_offset, part.line_elements);
}

} // namespace

void bind_layouts(nb::module_ &module)
{
    using namespace nb::literals;
    nb::class_<Layout>(module, "Layout")
        .def("local_part", local_part)
        .def_prop_ro("op", [](const Layout &self) { return int(sv_layout_op(self.layout)); });
    module.def("layout_from_mesh", from_mesh);
    module.def("layout_from_text", from_text);
    module.def("layout_from_boxes", from_boxes);
    module.def("layouts_for_list", for_list, "ranks"_a, "sizes"_a, "alignment"_a.none());
}
