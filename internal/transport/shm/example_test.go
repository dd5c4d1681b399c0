package shm_test

import (
	"context"
	"fmt"
	"log"
	"sync"

	"github.com/gpucomm/gpucomm/internal/transport/shm"
)

func ExampleBootstrapServer() {
	server, err := shm.NewBootstrapServer(2) // in the launcher
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()

	nodes := make([]*shm.Node, 2)
	var ranks sync.WaitGroup
	for rank := range nodes {
		ranks.Go(func() { // each in a process of its own, with server.Env(rank)
			node, err := shm.Join(context.Background(), server.Address(), rank, 2)
			if err != nil {
				log.Fatal(err)
			}
			nodes[rank] = node
		})
	}
	ranks.Wait()
	defer nodes[0].Close()
	fmt.Println(nodes[1].Close())
	fmt.Print(server.Report())
	// Output:
	// <nil>
	// rank  state                            last call
	// 0     not in a wait                    nothing yet
	// 1     closed                           nothing yet
}
