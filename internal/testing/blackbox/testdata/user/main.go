// Command user sums device buffers over all ranks, checks the sum, and prints how it is set up as JSON.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"os"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/gpucomm/gpucomm/buffer"
	"github.com/gpucomm/gpucomm/comm"
	"github.com/gpucomm/gpucomm/reduceops"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	c, err := comm.Join(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	gpu, err := c.Device()
	if err != nil {
		return err
	}
	stream, err := gpu.NewStream()
	if err != nil {
		return err
	}
	host := slices.Repeat([]int{c.Rank() + 1}, 1000)
	x, err := buffer.Alloc[int](stream, len(host))
	if err != nil {
		return err
	}
	defer x.Free()
	sum := comm.AllReduce(x, x, reduceops.Sum)
	if err := errors.Join(buffer.Copy(x, buffer.Of(host)), c.Do(ctx, sum), buffer.Copy(buffer.Of(host), x)); err != nil || c.Rank() != 0 {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(map[string]any{
		"ok":    slices.Equal(host, slices.Repeat([]int{c.Size() * (c.Size() + 1) / 2}, len(host))),
		"ranks": c.Size(), "staged": c.Explain(sum).Staged, "settings": c.Info().Settings, "build_tags": tags(),
	})
}

func tags() []string {
	info, _ := debug.ReadBuildInfo()
	for _, setting := range info.Settings {
		if setting.Key == "-tags" {
			return strings.Split(setting.Value, ",")
		}
	}
	return nil
}
