// Package kernels holds the GPU kernels: one CUDA C++ template, and the PTX that is compiled from it.
// There is one module for each element type, so the driver compiles only the types that a program uses.
package kernels

import (
	"embed"
	"fmt"
	"strings"

	"github.com/gpucomm/gpucomm/reduceops"
)

//go:generate go run ./gen

// Template holds the C++ sources.
//
//go:embed *.cuh
var Template embed.FS

//go:embed ptx/*.ptx
var modules embed.FS

// Types lists the types that have a module. That of [reduceops.TypeOpaque] moves data.
func Types() []reduceops.Type { return append(reduceops.Types(), reduceops.TypeOpaque) }

// Path names the file of t's module, from this package's folder.
func Path(t reduceops.Type) string { return "ptx/" + identifier(t) + ".ptx" }

// PTX returns t's module.
func PTX(t reduceops.Type) (string, error) {
	ptx, err := modules.ReadFile(Path(t))
	if err != nil {
		return "", fmt.Errorf("there are no kernels for %v", t)
	}
	return string(ptx), nil
}

// Suffix follows "combine_", "combine_views_" and "accumulate_" in the names of a reduction's kernels.
func Suffix(t reduceops.Type, op reduceops.Operator) string { return identifier(t) + "_" + op.String() }

func identifier(t reduceops.Type) string {
	return strings.NewReplacer("Loc[", "loc_", "]", "").Replace(t.String())
}

// Source returns the C++ that instantiates the template for t.
func Source(t reduceops.Type) string {
	source := "#include \"kernels.cuh\"\n"
	if t == reduceops.TypeOpaque {
		return source + "PERMUTATIONS\n"
	}
	element := strings.NewReplacer("Loc[", "loc<element::", "]", ">", "bool", "boolean").Replace(t.String())
	for _, op := range reduceops.Operators() {
		if reduceops.Builtin(t, op) != nil {
			source += fmt.Sprintf("REDUCTION(%s, element::%s, %v)\n", Suffix(t, op), element, op)
		}
	}
	return source
}
