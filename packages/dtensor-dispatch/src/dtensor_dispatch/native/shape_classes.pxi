# A shape class: the calls that differ only in sizes, and in none of the ways that torch looks at.
#
# Two calls of an op are in one class when they agree in their layouts, dtypes and other arguments, in
# which sizes are equal to each other, to 0 and to 1, in how each size compares with and divides by
# every number of shards, and in how their strides nest. _templates.py says what a class shares.

cdef enum Nesting:  # how a dimension follows the one inside it
    BROADCAST
    DENSE
    GAP


@cython.final
cdef class ShapeClass:
    cdef readonly tuple key
    cdef readonly vector[int64_t] symbols  # each distinct size of this call; 0 and 1 come first
    cdef readonly vector[int64_t] strides  # of the operands, in a row
    cdef readonly bint pins_sizes

    cdef int write_sizes(self, Key& key, sizes) except -1:
        cdef int64_t size
        cdef size_t symbol
        key.push_back(len(sizes))
        for size in sizes:
            symbol = 0
            while symbol < self.symbols.size() and self.symbols[symbol] != size:
                symbol += 1
            if symbol == self.symbols.size():
                self.symbols.push_back(size)
            key.push_back(symbol)
        return 0

    cdef bint write_nesting(self, Key& key, tuple shape, tuple strides) except -1:
        """Describe the dimensions from the innermost out. False if they overlap."""
        cdef vector[pair[int64_t, Py_ssize_t]] order
        cdef int64_t stride, extent = 1
        cdef Py_ssize_t dim
        for dim in range(len(shape)):
            self.strides.push_back(strides[dim])
            order.push_back(pair[int64_t, Py_ssize_t](2 * self.strides.back() + (<int64_t>shape[dim] > 1), dim))
        sort(order.begin(), order.end())
        for place in order:
            stride, dim = place.first // 2, place.second
            if 0 < stride < extent:
                return False
            write_pair(key, dim, BROADCAST if stride == 0 else DENSE if stride == extent else GAP)
            if stride:
                extent = stride * max(<int64_t>shape[dim], 1)
        return True

    cdef object follow(self, recipe):
        """The Spec that a recipe gives for this call, or None if its explanations of a stride disagree."""
        cdef vector[int64_t] values = self.symbols
        cdef int64_t stride
        cdef size_t first, second
        layout, dtype, sizes, explained = <tuple>recipe  # a NamedTuple of _templates.py
        values.insert(values.end(), self.strides.begin(), self.strides.end())
        strides = [0] * len(sizes)
        for dim, products in <tuple?>explained:
            stride = -1
            for first, second in <tuple?>products:
                if stride != -1 and stride != values.at(first) * values.at(second):
                    return None
                stride = values.at(first) * values.at(second)
            strides[dim] = stride
            values.push_back(stride)
        return planner.Spec(layout, tuple([values.at(first) for first in <tuple?>sizes]), tuple(strides), dtype)

    cdef object resize(self, template, mesh):
        """The template's decision for this call, or None."""
        decision, recipes, local_shape_at = template.decision, template.recipes, template.local_shape_at
        outputs = []
        for recipe in <tuple?>recipes:
            outputs.append(None if recipe is None else self.follow(recipe))
            if recipe is not None and outputs[len(outputs) - 1] is None:
                return None
        fields = list(decision)
        fields[0] = tuple(outputs)
        if local_shape_at is not None:
            fields[2] = ((local_shape_at, planner.local_shape(outputs[0], mesh.get_coordinate())),)
        return tuple.__new__(type(decision), fields)


cdef ShapeClass classify(Site site, list arguments, list operands):
    cdef ShapeClass found = ShapeClass.__new__(ShapeClass)
    cdef Key key
    cdef int64_t count
    cdef size_t i
    if site.family is None:
        return None
    derived = ()
    if site.family is not planner.no_new_sizes:
        arguments = list(arguments)
        derived = planner.read_sizes(site.family, arguments)
        if derived is None:
            return None
    found.symbols = (0, 1)
    found.pins_sizes = type(arguments[len(arguments) - 1]) is planner.Pinned
    write_pair(key, site.serial, <int64_t>default_dtype())
    for spec in operands:
        found.write_sizes(key, spec.shape)
        if not found.write_nesting(key, spec.shape, spec.stride):
            return None
    found.write_sizes(key, derived)
    layouts = tuple([spec.layout for spec in operands])
    for count in planner.shard_counts(layouts):
        for i in range(2, found.symbols.size()):
            write_pair(key, found.symbols[i] % count == 0, found.symbols[i] > count)
    # A family may have added facts after the op's own arguments.
    others = [frozen(arguments[i], site.roles[i] if i < site.roles.size() else BY_VALUE) for i in range(len(arguments))]
    found.key = (<char*>key.data())[:key.size() * sizeof(int64_t)], layouts, tuple(others)
    return found


cdef object frozen(value, int role):
    kind = type(value)
    if kind is planner.Spec:
        return value.dtype
    if kind is list:
        return tuple([frozen(item, role) for item in <list>value])
    if role == BY_TYPE or (role == EXPONENT and (kind is int or kind is float) and not in_key(role, value)):
        return kind
    return kind, value
