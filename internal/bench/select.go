package bench

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/gpucomm/gpucomm/internal/conformance"
	"github.com/gpucomm/gpucomm/internal/setting"
	"github.com/gpucomm/gpucomm/internal/transport"
)

// Selection chooses cells, in the words that people type. Each list of words also takes "all".
type Selection struct {
	Operations, Sizes, Modes, Verbs, Memories, Types, Operators []string
	InPlace, Unaligned, Strided, Prepared                       string // no, yes or both
	Lanes                                                       []int  // lane 0 if empty
}

// AddFlags adds a flag for each field, with its present value as the default.
func (s *Selection) AddFlags(flags *pflag.FlagSet) {
	list := func(into *[]string, name, short, help string) {
		flags.StringSliceVarP(into, name, short, *into, "a `list` of "+help)
	}
	list(&s.Operations, "ops", "o", "operations, or all, reductions or moves:\n"+strings.Join(Operations[:len(Operations)/2], ", ")+
		",\n"+strings.Join(Operations[len(Operations)/2:], ", ")+
		"\n"+CombineValue+" is comm.Combine of one float64, and "+Combine+" is the floor of reductions")
	list(&s.Sizes, "sizes", "s", "a block's bytes, such as 1200 or 16KiB; 8:1MiB doubles, and 8:1MiB:10 goes up tenfold;\n"+
		"switches is the sizes on each side of a change of algorithm")
	list(&s.Modes, "mode", "", "reused (untouched buffers), fresh (input rewritten and output read in each call)")
	list(&s.Verbs, "verb", "", "do, start (and Wait), enqueue")
	list(&s.Memories, "memory", "m", "slice (Go's), host (AllocHost), device")
	list(&s.Types, "type", "", "element types, such as float64 or bfloat16")
	list(&s.Operators, "operator", "", "operators, such as Sum or Max (default: Sum, or the type's first)")
	flags.IntSliceVar(&s.Lanes, "lane", s.Lanes, "a `list` of lanes (default 0)")
	choice := func(into *string, name, help string) {
		flags.StringVar(into, name, *into, help+"; =both also times the plain form")
		flags.Lookup(name).NoOptDefVal = "yes"
	}
	choice(&s.InPlace, "in-place", "use the in-place form, where there is one")
	choice(&s.Prepared, "prepared", "time runs of Comm.Prepare's result, where the operation can be prepared")
	choice(&s.Unaligned, "unaligned", "start buffers off a cache line")
	choice(&s.Strided, "strided", "use tiles with rows of 4 KiB")
}

// Words returns the choices that words name, in their order and once each. The word all names every one.
func Words(flag string, words, choices []string, groups map[string][]string) (chosen []string, err error) {
	all := map[string][]string{"all": choices}
	names := append(slices.Clone(choices), "all")
	for name, group := range groups {
		all[name], names = group, append(names, name)
	}
	slices.Sort(names[len(choices):])
	for _, word := range words {
		name, err := setting.OneOf(word, names...)
		if err != nil {
			return nil, fmt.Errorf("--%s has %q: %w", flag, word, err)
		}
		if group, ok := all[name]; ok {
			chosen = append(chosen, group...)
		} else {
			chosen = append(chosen, name)
		}
	}
	if chosen == nil {
		return nil, fmt.Errorf("--%s is empty", flag)
	}
	return Unique(chosen), nil
}

// Unique returns the first of each value, in order.
func Unique[T comparable](values []T) (unique []T) {
	seen := map[T]bool{}
	for _, v := range values {
		if !seen[v] {
			seen[v], unique = true, append(unique, v)
		}
	}
	return unique
}

func operationGroups() map[string][]string {
	groups := map[string][]string{"Send": {PingPong}, "Recv": {PingPong}, "Bcast": {"Broadcast"}}
	for _, name := range Operations {
		k := Cell{Operation: name}
		if !k.IsFloor() {
			groups["all"] = append(groups["all"], name)
		}
		if k.Collective() && k.Reduces() {
			groups["reductions"] = append(groups["reductions"], name)
		} else if k.Moves() {
			groups["moves"] = append(groups["moves"], name)
		}
	}
	return groups
}

// Cells returns every combination that has a meaning, for a job of that many ranks. Sizes are rounded
// up to whole elements.
func (s *Selection) Cells(ranks int) ([]Cell, error) {
	b := builder{cells: []Cell{{}}}
	b.vary("ops", s.Operations, Operations, operationGroups(), func(k *Cell) *string { return &k.Operation })
	b.vary("memory", s.Memories, Memories, map[string][]string{"AllocHost": {"host"}, "gpu": {"device"}}, func(k *Cell) *string { return &k.Memory })
	b.vary("verb", s.Verbs, Verbs, nil, func(k *Cell) *string { return &k.Verb })
	b.vary("type", s.Types, conformance.Types, nil, func(k *Cell) *string { return &k.Type })
	if len(s.Operators) > 0 {
		var operators []string
		for _, t := range conformance.Types {
			operators = append(operators, conformance.Operators(t)...)
		}
		b.vary("operator", s.Operators, Unique(operators), nil, func(k *Cell) *string { return &k.Operator })
	}
	b.toggle("in-place", s.InPlace, func(k *Cell) *bool { return &k.InPlace })
	b.toggle("prepared", s.Prepared, func(k *Cell) *bool { return &k.Prepared })
	b.toggle("unaligned", s.Unaligned, func(k *Cell) *bool { return &k.Unaligned })
	b.toggle("strided", s.Strided, func(k *Cell) *bool { return &k.Strided })
	if b.err != nil {
		return nil, b.err
	}
	for _, lane := range s.Lanes {
		if err := checkLane(lane); err != nil {
			return nil, fmt.Errorf("--lane: %w", err)
		}
	}
	if len(s.Lanes) > 0 {
		b.cells = multiply(b.cells, s.Lanes, func(k *Cell) *int { return &k.Lane })
	}
	var sized []Cell
	for _, k := range b.cells {
		sizes, err := parseSizes(s.Sizes, conformance.ElementSize(k.Type), ranks)
		if err != nil {
			return nil, err
		}
		for _, k.Bytes = range sizes {
			sized = append(sized, k.normalize())
		}
	}
	b.cells = Unique(sized)
	if b.vary("mode", s.Modes, Modes, map[string][]string{"both": Modes}, func(k *Cell) *string { return &k.Mode }); b.err != nil {
		return nil, b.err
	}
	first := b.cells[0]
	if b.cells = slices.DeleteFunc(b.cells, func(k Cell) bool { return k.Check() != nil }); len(b.cells) == 0 {
		return nil, fmt.Errorf("%s %s: %w", first.Operation, first.Type, first.Check())
	}
	return b.cells, nil
}

// normalize drops what makes no difference to the operation.
func (k Cell) normalize() Cell {
	if k.Operator == "" || !k.Reduces() {
		k.Operator = conformance.Operators(k.Type)[0]
	}
	k.InPlace, k.Prepared = k.InPlace && k.hasInPlaceForm(), k.Prepared && k.canPrepare()
	if k.IsFloor() {
		k.Verb, k.Strided, k.Lane = Verbs[0], false, 0
	}
	if k.Operation == "Barrier" {
		k = Cell{Operation: k.Operation, Verb: k.Verb, Memory: Memories[0], Type: conformance.Types[0], Operator: "Sum", Lane: k.Lane, Prepared: k.Prepared}
	}
	if k.Operation == CombineValue {
		k = k.toCombineValue()
	}
	return k
}

// builder multiplies cells by the values of one field after another.
type builder struct {
	cells []Cell
	err   error
}

func multiply[T any](cells []Cell, values []T, field func(*Cell) *T) (product []Cell) {
	for _, k := range cells {
		for _, *field(&k) = range values {
			product = append(product, k)
		}
	}
	return product
}

func (b *builder) vary(flag string, words, choices []string, groups map[string][]string, field func(*Cell) *string) {
	if b.err == nil {
		words, b.err = Words(flag, words, choices, groups)
		b.cells = multiply(b.cells, words, field)
	}
}

func (b *builder) toggle(flag, word string, field func(*Cell) *bool) {
	if word == "" || b.err != nil {
		return
	}
	if _, err := setting.OneOf(word, "both", "all"); err == nil {
		b.cells = multiply(b.cells, []bool{false, true}, field)
	} else if on, err := setting.Bool(word); err == nil {
		b.cells = multiply(b.cells, []bool{on}, field)
	} else {
		b.err = fmt.Errorf("--%s is %q: it must be yes, no or both", flag, word)
	}
}

var rangeSeparator = regexp.MustCompile(`\b\s*(:|\.\.|-)`)

func parseSizes(words []string, element, ranks int) (sizes []int, err error) {
	for _, word := range words {
		if _, err := setting.OneOf(word, "switches"); err == nil {
			sizes = append(sizes, aroundSwitches(element, ranks)...)
			continue
		}
		more, err := parseRange(word)
		if err != nil {
			return nil, fmt.Errorf("--sizes has %q: %w", word, err)
		}
		for _, size := range more {
			sizes = append(sizes, (size+element-1)/element*element)
		}
	}
	if sizes == nil {
		return nil, errors.New("--sizes is empty")
	}
	slices.Sort(sizes)
	return slices.Compact(sizes), nil
}

func parseRange(word string) (sizes []int, err error) {
	var numbers []int
	for _, part := range rangeSeparator.Split(word, 3) {
		n, err := setting.Size(part, 0)
		if err != nil {
			return nil, errors.New("it must be a size such as 1200 or 16KiB, or a range such as 8:1MiB")
		}
		numbers = append(numbers, n)
	}
	if len(numbers) == 1 {
		return numbers, nil
	}
	first, last, factor := numbers[0], numbers[1], append(numbers, 2)[2]
	if first < 1 || last < first || factor < 2 {
		return nil, errors.New("a range goes up from at least 1, by a factor of at least 2")
	}
	for sizes = []int{first}; first <= last/factor; sizes = append(sizes, first) {
		first *= factor
	}
	return sizes, nil
}

// aroundSwitches returns each threshold, for one block and for all ranks' blocks together, with an
// element less and an element more.
func aroundSwitches(element, ranks int) (sizes []int) {
	for _, threshold := range []int{
		transport.CopyBelow, transport.EagerBytes, transport.InlineBytes, transport.WholeBelow,
		transport.SlotBytes, transport.StepBytes, transport.ScratchBytes,
	} {
		for _, bytes := range []int{threshold, threshold / ranks} {
			count := max(bytes/element, 1)
			sizes = append(sizes, (count-1)*element, count*element, (count+1)*element)
		}
	}
	return sizes
}
