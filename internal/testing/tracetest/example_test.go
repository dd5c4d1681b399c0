package tracetest_test

import (
	"fmt"
	"log"
	"os"

	"github.com/gpucomm/gpucomm/internal/testing/tracetest"
)

func ExampleRead() {
	file, err := os.CreateTemp("", "trace")
	if err != nil {
		log.Fatal(err)
	}
	defer os.Remove(file.Name())
	defer file.Close()
	fmt.Fprint(file, `[
		{"ph":"M","name":"process_name","args":{"name":"rank 0"}},
		{"ph":"M","name":"thread_name","tid":1,"args":{"name":"operations"}},
		{"ph":"X","name":"first","tid":1,"ts":0,"dur":2},
		{"ph":"X","name":"second","tid":1,"ts":1,"dur":2}]`)
	spans, err := tracetest.Read(file.Name())
	fmt.Println(len(spans), "spans; they nest:", err == nil)
	// Output: 2 spans; they nest: false
}
