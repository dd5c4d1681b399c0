package core_test

import (
	"context"
	"fmt"

	"github.com/gpucomm/gpucomm/internal/config"
	"github.com/gpucomm/gpucomm/internal/core"
	"github.com/gpucomm/gpucomm/internal/memory"
	"github.com/gpucomm/gpucomm/internal/transport"
)

func ExampleRun() {
	fmt.Println(core.Run(context.Background(), 2, func(ctx context.Context, c *core.Comm) error {
		values := []int{7 * (1 - c.Rank())}
		var broadcast core.Op
		broadcast.Init[int](transport.Broadcast, 0, new(memory.Of(values)), new(memory.Of(values)))
		err := c.Do(ctx, broadcast)
		if c.Rank() == 1 {
			fmt.Println(values)
		}
		return err
	}, config.Options{}))
	// Output:
	// [7]
	// <nil>
}
