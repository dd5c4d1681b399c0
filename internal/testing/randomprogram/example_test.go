package randomprogram_test

import (
	"context"
	"fmt"
	"time"

	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/internal/testing/randomprogram"
)

func ExampleRun() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	fmt.Println(comm.Run(ctx, 2, func(ctx context.Context, c *comm.Comm) error {
		_, err := randomprogram.Run(ctx, c, 1, 1)
		return err
	}, comm.WithBackend(comm.BackendSim)))
	// Output: <nil>
}
