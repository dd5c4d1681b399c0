package bootstrap_test

import (
	"fmt"
	"log"

	"github.com/gpucomm/gpucomm/internal/bootstrap"
	"github.com/gpucomm/gpucomm/internal/config"
)

func ExampleJoinGoroutines() {
	members, err := bootstrap.JoinGoroutines(&config.Settings{}, 2)
	if err != nil {
		log.Fatal(err)
	}
	for _, m := range members {
		fmt.Println(m.Launcher, m.Rank, m.NodeOf, m.Node.Close())
	}
	// Output:
	// comm.Run 0 [0 0] <nil>
	// comm.Run 1 [0 0] <nil>
}
