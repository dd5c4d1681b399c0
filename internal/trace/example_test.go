package trace_test

import (
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/gpucomm/gpucomm/internal/testing/tracetest"
	"github.com/gpucomm/gpucomm/internal/trace"
)

func Example() {
	dir, err := os.MkdirTemp("", "trace")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "job.json")
	err = trace.Create(path)
	recorder, openErr := trace.Open(path, 3)
	if err := errors.Join(err, openErr); err != nil {
		fmt.Println(err)
		return
	}

	track := recorder.Begin("AllReduce")
	track.Span("waiting for peers", track.Now())
	track.End(map[string]any{"bytes": 8})
	fmt.Println(recorder.Close())

	spans, _ := tracetest.Read(path)
	for _, span := range spans {
		fmt.Println(span.Rank, span.Name, span.Details)
	}
	// Output:
	// <nil>
	// 3 AllReduce map[bytes:8]
	// 3 waiting for peers map[]
}
