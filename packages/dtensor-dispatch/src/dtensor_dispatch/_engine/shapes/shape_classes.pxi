# A shape class: the calls that differ only in sizes, and in none of the ways that torch looks at.
#
# Two calls of an op are in one class when they agree in their layouts, dtypes and other arguments, in
# which sizes are equal to each other, to 0 and to 1, in how each size compares with and divides by
# every number of shards, and in how their strides nest.
# templates.py says what a class shares.

cdef enum Nesting:  # how a dimension follows the one inside it
    BROADCAST
    DENSE
    GAP


@cython.final
cdef class Templates(CacheEntry):
    cdef dict by_values  # nearly always one, but -1 and -2, for instance, have the same hash


@cython.final
cdef class ShapeClass:
    cdef Key key  # ends with the hash of `values`
    cdef tuple values  # what cannot be written in a key: the layouts, and the other arguments
    cdef readonly vector[int64_t] symbols  # each distinct size of this call; 0 and 1 come first
    cdef readonly vector[int64_t] strides  # of the operands, in a row
    cdef readonly list arguments  # as the op's size reader left them

    cdef object find_template(self):
        cdef Templates kept = <Templates>templates.get(self.key)
        return None if kept is None else kept.by_values.get(self.values)

    cdef int keep_template(self, template) except -1:
        cdef Templates kept = <Templates>templates.get(self.key)
        if kept is None:
            kept = Templates.__new__(Templates)
            kept.by_values = {}
            templates.put(self.key, kept)
        kept.by_values[self.values] = template
        return 0

    cdef int write_symbols(self, Key& key, sizes) except -1:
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

    cdef Output follow(self, recipe):
        """The result that a recipe gives for this call, or None if its explanations of a stride disagree."""
        cdef vector[int64_t] values = self.symbols
        cdef int64_t stride
        cdef size_t first, second
        cdef tuple sizes = recipe.sizes
        values.insert(values.end(), self.strides.begin(), self.strides.end())
        strides = [0] * len(sizes)
        for dim, explanations in <tuple?>recipe.strides:
            stride = -1
            for first, second in <tuple?>explanations:
                if stride != -1 and stride != values.at(first) * values.at(second):
                    return None
                stride = values.at(first) * values.at(second)
            strides[dim] = stride
            values.push_back(stride)
        spec = Spec(recipe.layout, tuple([values.at(first) for first in sizes]), tuple(strides), recipe.dtype)
        cdef dict fields = (<dict?>recipe.fields).copy()
        meta = TorchSize(spec.shape), spec.stride, fields["tensor_meta"].dtype
        fields["tensor_meta"] = new_record(TensorMeta, meta)
        return output_for(spec, fields)

    cdef list resize_outputs(self, template):
        """An Output or None for each result of this call, or None if the template does not fit it."""
        outputs = []
        for recipe in <tuple?>template.recipes:
            output = None if recipe is None else self.follow(recipe)
            if recipe is not None and output is None:
                return None
            outputs.append(output)
        return outputs


cdef tuple resize_rewrites(template, list outputs, mesh):
    if template.local_shape_at is None:
        return template.plan.rewrites
    return ((template.local_shape_at, local_shape((<Output?>outputs[0]).spec, mesh.get_coordinate())),)


cdef ShapeClass classify(Signature signature, list arguments, list operands):
    """The call's shape class, or None if it has none."""
    cdef int64_t count
    cdef size_t i
    if not signature.has_shape_classes:
        return None
    derived = ()
    if signature.read_sizes is not None:
        arguments = list(arguments)
        derived = signature.read_sizes(arguments)
        if derived is None:
            return None
    cdef ShapeClass found = ShapeClass.__new__(ShapeClass)
    found.symbols, found.arguments = (0, 1), arguments
    write_pair(found.key, signature.serial, <int64_t>default_dtype())
    for spec in operands:
        found.write_symbols(found.key, spec.shape)
        if not found.write_nesting(found.key, spec.shape, spec.stride):
            return None
    found.write_symbols(found.key, derived)
    layouts = tuple([spec.layout for spec in operands])
    cdef vector[int64_t] counts = shard_counts(layouts)
    for count in counts:
        for i in range(2, found.symbols.size()):
            write_pair(found.key, found.symbols[i] % count == 0, found.symbols[i] > count)
    # A size reader may have added facts after the op's own arguments.
    others = [
        hashable(arguments[i], signature.parameters[i] if i < signature.parameters.size() else Parameter(0, 0, 0))
        for i in range(len(arguments))
    ]
    found.values = layouts, tuple(others)
    found.key.push_back(hash(found.values))
    return found


cdef vector[int64_t] shard_counts(tuple layouts) except *:
    """Every number of pieces that a strategy could cut a dimension into, and 1."""
    cdef vector[int64_t] counts, factors
    cdef int64_t factor
    counts.push_back(1)
    meshes = []
    for layout in layouts:
        if layout.mesh not in meshes:
            meshes.append(layout.mesh)
            for factor in layout.mesh.shape:
                add_multiples(counts, factor)
        for placement in <tuple?>layout.placements:
            if type(placement) is CoreStridedShard and add_if_new(factors, placement.split_factor):
                add_multiples(counts, factors.back())
    return counts


cdef void add_multiples(vector[int64_t]& counts, int64_t factor) noexcept:
    cdef size_t i
    for i in range(counts.size()):
        if counts[i] <= INT64_MAX // factor:  # no size is larger
            add_if_new(counts, counts[i] * factor)


cdef inline bint add_if_new(vector[int64_t]& numbers, int64_t number) noexcept:
    if find(numbers.begin(), numbers.end(), number) != numbers.end():
        return False
    numbers.push_back(number)
    return True


cdef object hashable(value, Parameter parameter):
    kind = type(value)
    if kind is Spec:
        return value.dtype
    if kind is list:
        return tuple([hashable(item, parameter) for item in <list>value])
    if parameter.type_only or ((kind is int or kind is float) and not in_key(parameter, value)):
        return kind
    return kind, value
