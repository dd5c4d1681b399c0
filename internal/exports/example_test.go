package exports_test

import (
	"fmt"

	"github.com/gpucomm/gpucomm/internal/exports"
)

// An allocation with two exports is freed after the second has lost its importers.
func ExampleInvalidate() {
	const base = 0x1000
	first := exports.Register(base, func() { fmt.Println("first invalidated") })
	second := exports.Register(base, func() { fmt.Println("second invalidated") })
	fmt.Println("deferred:", exports.Invalidate(func() { fmt.Println("freed") }, base))
	first.Unregister()
	fmt.Println("one export left")
	second.Unregister()
	// Output:
	// first invalidated
	// second invalidated
	// deferred: true
	// one export left
	// freed
}
