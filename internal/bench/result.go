package bench

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/gpucomm/gpucomm/comm"
)

// Result is the time of a cell.
type Result struct {
	// Side names what was timed: [Side] or a peer.
	Side  string `json:"side"`
	Ranks int    `json:"ranks"`
	Cell
	Microseconds float64 `json:"microseconds"`
	// Floor is the microseconds of the same bytes copied or combined locally, where that was timed.
	Floor float64 `json:"floor_microseconds,omitempty"`
	// Route is the route that the checked call took.
	Route comm.Route `json:"route,omitzero"`
	// Device names the GPU, or the simulation, of a cell on device memory.
	Device string `json:"device,omitempty"`
	// Simulated marks a time that says nothing about a GPU.
	Simulated bool `json:"simulated,omitempty"`
	// Distance is filled in by the sweep.
	Distance Distance `json:"core_distance_ns,omitzero"`
}

// Distance bounds the nanoseconds that a cache line took between two cores, just before and after a run.
type Distance struct {
	Least float64 `json:"least"`
	Most  float64 `json:"most"`
}

// Bandwidth returns the algorithm's and the bus bandwidth in GB/s, as nccl-tests defines them.
func (r Result) Bandwidth() (algorithm, bus float64) {
	bytes, factor := r.busBytes(r.Ranks)
	algorithm = bytes / r.Microseconds / 1e3
	return algorithm, algorithm * factor
}

// Encoder writes results as a JSON array, a line each, as they come.
type Encoder struct {
	To    io.Writer
	begun bool
}

// Add writes a result.
func (e *Encoder) Add(r Result) error {
	algorithm, bus := r.Bandwidth()
	line, err := json.Marshal(struct {
		Result
		Algorithm float64 `json:"algorithm_gb_per_s"`
		Bus       float64 `json:"bus_gb_per_s"`
	}{r, algorithm, bus})
	if err != nil {
		return err
	}
	before := ","
	if !e.begun {
		before, e.begun = "[", true
	}
	_, err = fmt.Fprintf(e.To, "%s\n%s", before, line)
	return err
}

// Close ends the array.
func (e *Encoder) Close() error {
	end := "\n]\n"
	if !e.begun {
		end = "[]\n"
	}
	_, err := io.WriteString(e.To, end)
	return err
}

// Decode reads a JSON array of results. With an error it returns those that came before it.
func Decode(from io.Reader) (results []Result, err error) {
	d := json.NewDecoder(from)
	if token, _ := d.Token(); token != json.Delim('[') {
		return nil, errors.New("this is no JSON array of results")
	}
	for d.More() {
		var r Result
		if err = d.Decode(&r); err == nil {
			err = r.Check()
		}
		if err == nil && (r.Ranks < 1 || r.Microseconds <= 0) {
			err = errors.New("its ranks and microseconds must be positive")
		}
		if err != nil {
			return results, fmt.Errorf("result %d: %w", len(results)+1, err)
		}
		results = append(results, r)
	}
	if _, err := d.Token(); err != nil {
		return results, fmt.Errorf("the results break off after %d", len(results))
	}
	return results, nil
}

// Load reads files of results.
func Load(paths ...string) (all []Result, err error) {
	for _, path := range paths {
		f, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		results, err := Decode(f)
		if err = errors.Join(err, f.Close()); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		all = append(all, results...)
	}
	return all, nil
}

// Key is what the runs of one measurement have in common.
type Key struct {
	Side  string
	Ranks int
	Cell
}

// Key returns what r measures.
func (r Result) Key() Key { return Key{r.Side, r.Ranks, r.Cell} }

// Best keeps the fastest run, and the least floor, of each measurement, in the order of their first runs.
func Best(runs []Result) (best []Result) {
	index := map[Key]int{}
	for _, r := range runs {
		i, seen := index[r.Key()]
		if !seen {
			index[r.Key()], best = len(best), append(best, r)
			continue
		}
		floors := slices.DeleteFunc([]float64{r.Floor, best[i].Floor}, func(floor float64) bool { return floor == 0 })
		if r.Microseconds < best[i].Microseconds {
			best[i] = r
		}
		if len(floors) > 0 {
			best[i].Floor = slices.Min(floors)
		}
	}
	return best
}
