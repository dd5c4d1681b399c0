// User imports only comm, buffer and reduceops, and reaches the device through them.
package main

import (
	"context"
	"log"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/reduceops"
)

func main() {
	log.Print(comm.Run(context.Background(), 2, func(ctx context.Context, c *comm.Comm) error {
		d, err := c.Device()
		if err != nil {
			return err
		}
		stream, err := d.NewStream()
		if err != nil {
			return err
		}
		x, err := buffer.Alloc[float32](stream, 3)
		if err != nil {
			return err
		}
		defer x.Free()
		return c.Do(ctx, comm.AllReduce(x, x, reduceops.Sum))
	}))
}
