package bench

import (
	"bytes"
	"encoding/xml"
	"fmt"
	"image/png"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/gpucomm/gpucomm/comm"
)

// madeUp gives each cell a microsecond, and one more for each thousand bytes.
func madeUp(side string, cells []Cell) (results []Result) {
	for _, k := range cells {
		results = append(results, Result{Side: side, Ranks: 4, Cell: k, Microseconds: 1 + float64(k.Bytes)/1000})
	}
	return results
}

func TestBandwidthIsThatOfNCCLTests(t *testing.T) {
	for operation, expected := range map[string][2]float64{
		"AllReduce": {1, 1.5}, "Reduce": {1, 1}, "Broadcast": {1, 1}, PingPong: {1, 1},
		"AllGather": {4, 3}, "ReduceScatter": {4, 3}, "AllToAll": {4, 3}, "Gather": {4, 3}, "ScatterV": {4, 3},
	} {
		algorithm, bus := Result{Ranks: 4, Cell: Cell{Operation: operation, Bytes: 2000}, Microseconds: 2}.Bandwidth()
		require.Equal(t, expected, [2]float64{algorithm, bus}, operation)
	}
}

func TestJSONSurvivesACutAnywhere(t *testing.T) {
	results := madeUp(`a "side"`, mustChoose(t, "-s", "0,8,1k", "--in-place=both"))
	results[1].Route, results[2].Distance = comm.Route{Transport: "shm", Staged: true}, Distance{50, 60}
	var text bytes.Buffer
	e := Encoder{To: &text}
	for _, r := range results {
		require.NoError(t, e.Add(r))
	}
	require.NoError(t, e.Close())
	got, err := Decode(bytes.NewReader(text.Bytes()))
	require.NoError(t, err)
	require.Equal(t, results, got)
	rapid.Check(t, func(t *rapid.T) {
		part := text.Bytes()[:rapid.IntRange(0, text.Len()-2).Draw(t, "cut")]
		got, err := Decode(bytes.NewReader(part))
		require.Error(t, err)
		require.GreaterOrEqual(t, len(got), bytes.Count(part, []byte("\n"))-1)
		require.Equal(t, results[:len(got)], append([]Result{}, got...))
	})
	for text, expected := range map[string]string{`{}`: "no JSON array", `[{"operation":"Nap"}]`: `result 1: the operation "Nap"`} {
		_, err := Decode(strings.NewReader(text))
		require.ErrorContains(t, err, expected)
	}
}

func TestBestKeepsTheLeastTimeAndFloor(t *testing.T) {
	run := func(side string, time, floor float64) Result {
		return Result{Side: side, Microseconds: time, Floor: floor}
	}
	require.Equal(t, []Result{run("a", 2, 1), run("b", 9, 0)},
		Best([]Result{run("a", 3, 1), run("b", 9, 0), run("a", 2, 0), run("a", 4, 2), run("b", 10, 0)}))
}

func TestTableSaysWhenTheRouteChangesAndWhatIsSimulated(t *testing.T) {
	var text strings.Builder
	table := Table{To: &text}
	for i, r := range madeUp(Side, mustChoose(t, "-m", "device", "-s", "8:32")) {
		r.Simulated, r.Route = true, comm.Route{Transport: "shm", Direct: i == 0, Staged: i > 0}
		require.NoError(t, table.Add(r, Cell{}))
	}
	require.Regexp(t, `(?s)^# AllReduce, device, 4 ranks\n# on the CPU simulation.*route: direct.* 8 .*route: staged[^#]* 16 [^#]* 32 [^#]*$`, text.String())
}

func TestProgressIsOnlyForTerminals(t *testing.T) {
	file, err := os.Create(filepath.Join(t.TempDir(), "log"))
	require.NoError(t, err)
	defer file.Close()
	NewProgress(file).Show(1, 2, "work")
	NewProgress(file).Clear()
	info, err := file.Stat()
	require.NoError(t, err)
	require.Zero(t, info.Size())

	screen, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	defer screen.Close()
	require.NoError(t, unix.IoctlSetPointerInt(int(screen.Fd()), unix.TIOCSPTLCK, 0))
	require.NoError(t, unix.IoctlSetWinsize(int(screen.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Col: 32}))
	number, err := unix.IoctlGetUint32(int(screen.Fd()), unix.TIOCGPTN)
	require.NoError(t, err)
	terminal, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	NewProgress(terminal).Show(1, 2, "work that is too long")
	require.NoError(t, terminal.Close())
	var shown bytes.Buffer
	_, _ = shown.ReadFrom(screen) // it ends with EIO
	require.Equal(t, "\r\x1b[K[==========          ] 1/2 work", shown.String())
}

func TestPlotPutsPeersOnTheSameAxes(t *testing.T) {
	const peer = `<b>$x_1$ & "MPI"`
	results := append(madeUp(peer, mustChoose(t, "-o", "AllReduce,Scan", "-s", "8:1M:32")),
		madeUp(Side, mustChoose(t, "-o", "AllReduce,Barrier", "-m", "slice,host", "-s", "0,8:1M:32"))...)
	path := filepath.Join(t.TempDir(), "a.SVG")
	require.NoError(t, Plot(path, results))
	svg, err := os.ReadFile(path)
	require.NoError(t, err)
	var picture struct {
		Texts []string `xml:"g>text"`
	}
	require.NoError(t, xml.Unmarshal(svg, &picture))
	count := map[string]int{}
	for _, text := range picture.Texts {
		count[text]++
	}
	for _, text := range []string{peer, "gpucomm, Go slices", "gpucomm, AllocHost", "AllReduce, reused, 4 ranks", "bytes in a block"} {
		require.Equal(t, 2, count[text], "%s in %q", text, picture.Texts)
	}
}

func TestPlotOfOnePointAndOfNone(t *testing.T) {
	path := filepath.Join(t.TempDir(), "a.png")
	require.ErrorContains(t, Plot(path, madeUp(Side, mustChoose(t, "-o", "Barrier"))), "series that have sizes, not 0")
	require.NoFileExists(t, path)
	results := madeUp(Side, mustChoose(t, "--type", "int8", "-s", "1"))
	results[0].Ranks = 1 // whose bus bandwidth is zero
	require.NoError(t, Plot(path, results))
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	picture, err := png.DecodeConfig(bytes.NewReader(data))
	require.NoError(t, err)
	require.Greater(t, picture.Width, 2*picture.Height)
}
