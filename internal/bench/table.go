package bench

import (
	"fmt"
	"io"
	"math"
	"os"
	"strconv"
	"strings"

	"golang.org/x/term"

	"github.com/gpucomm/gpucomm/comm"
)

// Table prints results as they come: a heading for each series and a line for each size, with the
// modes side by side.
type Table struct {
	To io.Writer

	line    []Result // one for each mode
	heading string
	route   comm.Route
}

// Add takes a result. Its line is printed once the next cell is known to belong on another.
func (t *Table) Add(r Result, next Cell) error {
	if t.line = append(t.line, r); shareBuffers(r.Cell, next) {
		return nil
	}
	var text strings.Builder
	if heading := t.head(); heading != t.heading {
		if t.heading != "" {
			text.WriteString("\n")
		}
		t.heading, t.route = heading, r.Route
		text.WriteString(heading)
		if r.Route.Transport != "" {
			fmt.Fprintf(&text, "# route: %v\n", r.Route)
		}
		text.WriteString(t.columns())
	} else if r.Route != t.route {
		t.route = r.Route
		fmt.Fprintf(&text, "# route: %v\n", r.Route)
	}
	fmt.Fprintf(&text, "%12d", r.Bytes)
	for _, r := range t.line {
		algorithm, bus := r.Bandwidth()
		fmt.Fprintf(&text, "  %10s %7s %7s %9s", Figure(r.Microseconds), Figure(algorithm), Figure(bus), Figure(r.Floor))
	}
	if !r.IsFloor() {
		text.WriteString("  ok")
	}
	t.line = t.line[:0]
	_, err := fmt.Fprintln(t.To, text.String())
	return err
}

func (t *Table) head() string {
	r := t.line[0]
	r.Mode = ""
	heading := fmt.Sprintf("# %s, %s, %s\n", r.Operation, r.Variant(), countRanks(r.Ranks))
	if r.Simulated {
		heading += "# on the CPU simulation, so these times say nothing about a GPU\n"
	} else if r.Device != "" {
		heading += "# on " + r.Device + "\n"
	}
	return heading
}

func (t *Table) columns() string {
	rows := [3]string{fmt.Sprintf("#%11s", ""), fmt.Sprintf("#%11s", "size"), fmt.Sprintf("#%11s", "(B)")}
	for _, r := range t.line {
		rows[0] += fmt.Sprintf("  %-36s", "    "+strings.Repeat("-", 12)+" "+r.Mode+" "+strings.Repeat("-", 18-len(r.Mode)))
		rows[1] += fmt.Sprintf("  %10s %7s %7s %9s", "time", "algbw", "busbw", "floor")
		rows[2] += fmt.Sprintf("  %10s %7s %7s %9s", "(us)", "(GB/s)", "(GB/s)", "(us)")
	}
	rows[0], rows[1] = strings.TrimRight(rows[0], " "), rows[1]+"  check"
	return strings.Join(rows[:], "\n") + "\n"
}

func countRanks(n int) string {
	if n == 1 {
		return "1 rank"
	}
	return fmt.Sprint(n, " ranks")
}

// Figure writes a number to three digits or to a whole number, and nothing as a dash.
func Figure(x float64) string {
	if x == 0 {
		return "-"
	}
	return strconv.FormatFloat(x, 'f', min(max(2-int(math.Floor(math.Log10(math.Abs(x)))), 0), 3), 64)
}

// Progress keeps one line on a terminal up to date. Anywhere else it prints nothing.
type Progress struct{ terminal *os.File }

// NewProgress returns the progress line of w.
func NewProgress(w io.Writer) Progress {
	if f, ok := w.(*os.File); ok && term.IsTerminal(int(f.Fd())) {
		return Progress{f}
	}
	return Progress{}
}

// Visible reports whether the line is on a terminal.
func (p Progress) Visible() bool { return p.terminal != nil }

// Show replaces the line.
func (p Progress) Show(done, total int, doing string) {
	if p.terminal == nil {
		return
	}
	const width = 20
	filled := width * done / max(total, 1)
	line := []rune(fmt.Sprintf("[%-*s] %d/%d %s", width, strings.Repeat("=", filled), done, total, doing))
	if columns, _, _ := term.GetSize(int(p.terminal.Fd())); columns > 0 { // a line that wraps cannot be replaced
		line = line[:min(len(line), columns-1)]
	}
	p.write(string(line))
}

// Clear removes the line, so that other output can replace it.
func (p Progress) Clear() {
	if p.terminal != nil {
		p.write("")
	}
}

func (p Progress) write(line string) { _, _ = p.terminal.WriteString("\r\x1b[K" + line) }
