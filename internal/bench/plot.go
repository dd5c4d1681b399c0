package bench

import (
	"cmp"
	"errors"
	"fmt"
	"image/color"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/plotutil"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"

	"github.com/gpucomm/gpucomm/internal/setting"
)

const (
	panelWidth  = 15 * vg.Centimeter
	panelHeight = 9.5 * vg.Centimeter
	margin      = 4 * vg.Millimeter
	mostRows    = 80
)

// Okabe and Ito's colours, which colour-blind readers can tell apart.
var palette = []color.RGBA{
	{0, 114, 178, 255}, {213, 94, 0, 255}, {0, 158, 115, 255}, {204, 121, 167, 255},
	{230, 159, 0, 255}, {86, 180, 233, 255}, {0, 0, 0, 255},
}

// CheckPlot reports why those cells could not be drawn in that file, before any time is spent on them.
func CheckPlot(path string, cells []Cell) error {
	var results []Result
	for _, k := range cells {
		results = append(results, Result{Side: Side, Cell: k})
	}
	_, err := plotFormat(path)
	if err == nil {
		_, err = os.Stat(filepath.Dir(path))
	}
	return cmp.Or(err, checkRows(len(charts(results))))
}

func checkRows(n int) error {
	if n == 0 || n > mostRows {
		return fmt.Errorf("a picture holds 1 to %d series that have sizes, not %d", mostRows, n)
	}
	return nil
}

func plotFormat(path string) (string, error) {
	format, err := setting.OneOf(strings.TrimPrefix(filepath.Ext(path), "."), "png", "svg", "pdf")
	if err != nil {
		return "", fmt.Errorf("the picture %q must end in .png, .svg or .pdf", path)
	}
	return format, nil
}

// chart is the results that share axes.
type chart struct {
	title   string
	results []Result
}

func (r Result) chartTitle() string {
	k := r.Cell
	if k.Memory = ""; r.OnDevice() {
		k.Memory = r.Memory
	}
	return fmt.Sprintf("%s, %s, %s", k.Operation, k.Variant(), countRanks(r.Ranks))
}

// Ours reports whether the result is this library's, in any of its settings.
func (r Result) Ours() bool { return strings.HasPrefix(r.Side, Side) }

func (r Result) label() string {
	switch {
	case r.Simulated:
		return r.Side + ", simulated GPU"
	case !r.Ours() || r.OnDevice():
		return r.Side
	case r.Memory == Memories[0]:
		return r.Side + ", Go slices"
	}
	return r.Side + ", AllocHost"
}

// charts has a chart for each of this library's series, which peers join.
func charts(results []Result) (all []chart) {
	for _, ours := range []bool{true, false} {
		for _, r := range results {
			if r.Bytes == 0 || r.Ours() != ours {
				continue
			}
			title := r.chartTitle()
			if i := slices.IndexFunc(all, func(c chart) bool { return c.title == title }); i >= 0 {
				all[i].results = append(all[i].results, r)
			} else if ours {
				all = append(all, chart{title, []Result{r}})
			}
		}
	}
	return all
}

// Plot draws latency and bus bandwidth against size, a row for each operation and mode, with the best
// run of every side on the same axes.
func Plot(path string, results []Result) error {
	format, err := plotFormat(path)
	if err != nil {
		return err
	}
	var rows [][]*plot.Plot
	var labels []string
	for _, c := range charts(Best(results)) {
		latency, err1 := c.panel("latency (µs)", &labels, true, func(r Result) float64 { return r.Microseconds })
		bandwidth, err2 := c.panel("bus bandwidth (GB/s)", &labels, false, func(r Result) float64 {
			_, bus := r.Bandwidth()
			return bus
		})
		if err := errors.Join(err1, err2); err != nil {
			return err
		}
		rows = append(rows, []*plot.Plot{latency, bandwidth})
	}
	if err := checkRows(len(rows)); err != nil {
		return err
	}
	canvas, err := draw.NewFormattedCanvas(2*panelWidth, vg.Length(len(rows))*panelHeight, format)
	if err != nil {
		return err
	}
	page := draw.New(canvas)
	page.SetColor(color.White)
	page.Fill(page.Path())
	tiles := draw.Tiles{Rows: len(rows), Cols: 2, PadX: 2 * margin, PadY: 2 * margin, PadTop: margin, PadBottom: margin, PadLeft: margin, PadRight: margin}
	for y, row := range rows {
		for x, panel := range row {
			panel.Draw(tiles.At(page, x, y))
		}
	}
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	_, err = canvas.WriteTo(f)
	return errors.Join(err, f.Close())
}

// panel draws one quantity. A line's look follows from its index in labels, so it is the same in all panels.
func (c chart) panel(quantity string, labels *[]string, logarithmic bool, y func(Result) float64) (*plot.Plot, error) {
	p := plot.New()
	p.Title.Text, p.X.Label.Text, p.Y.Label.Text = c.title, "bytes in a block", quantity
	for _, f := range []*font.Font{&p.Title.TextStyle.Font, &p.X.Label.TextStyle.Font, &p.Y.Label.TextStyle.Font,
		&p.X.Tick.Label.Font, &p.Y.Tick.Label.Font, &p.Legend.TextStyle.Font} {
		f.Variant = "Sans"
	}
	p.Legend.Top, p.Legend.Left, p.Legend.XOffs, p.Legend.TextStyle.Font.Size = true, true, margin/2, 10
	p.Legend.YOffs, p.Legend.Padding, p.Title.Padding = -margin/2, 2, margin/2
	grid := plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = color.Gray{225}, color.Gray{225}
	p.Add(grid)

	var order []Result
	lines := map[string]plotter.XYs{}
	for _, r := range c.results {
		if lines[r.label()] == nil {
			order = append(order, r)
		}
		lines[r.label()] = append(lines[r.label()], plotter.XY{X: float64(r.Bytes), Y: y(r)})
	}
	for _, r := range order {
		xys := lines[r.label()]
		slices.SortFunc(xys, func(a, b plotter.XY) int { return cmp.Compare(a.X, b.X) })
		line, points, err := plotter.NewLinePoints(xys)
		if err != nil {
			return nil, err
		}
		*labels = Unique(append(*labels, r.label()))
		i := slices.Index(*labels, r.label())
		line.Color, line.Width = palette[i%len(palette)], 2
		points.Color, points.Shape, points.Radius = line.Color, draw.CircleGlyph{}, 2.5
		if !r.Ours() {
			line.Width, line.Dashes, points.Shape = 1, []vg.Length{4, 2}, plotutil.Shape(i)
		}
		p.Add(line, points)
		p.Legend.Add(r.label(), line, points)
	}

	p.X.Scale, p.X.Min, p.X.Max = plot.LogScale{}, p.X.Min/1.5, p.X.Max*1.5
	p.X.Tick.Marker = powers(2, func(x float64) string { return setting.FormatSize(int(x)) })
	if logarithmic {
		p.Y.Scale, p.Y.Min, p.Y.Max = plot.LogScale{}, math.Pow(10, math.Floor(math.Log10(p.Y.Min))), math.Pow(10, math.Floor(math.Log10(p.Y.Max))+1)
		p.Y.Tick.Marker = powers(10, decimal)
	} else {
		p.Y.Min, p.Y.Max, p.Y.Tick.Marker = 0, cmp.Or(1.1*p.Y.Max, 1), plot.TickerFunc(roundSteps)
	}
	return p, nil
}

func decimal(x float64) string { return strconv.FormatFloat(x, 'f', -1, 32) }

// roundSteps labels at most eight round numbers from zero.
func roundSteps(_, high float64) (ticks []plot.Tick) {
	unit, factors := math.Pow(10, math.Floor(math.Log10(high/8))), []float64{1, 2, 5, 10, 20}
	step := unit * factors[slices.IndexFunc(factors, func(f float64) bool { return 8*f*unit > high })]
	for i := 0.0; i*step <= high; i++ {
		ticks = append(ticks, plot.Tick{Value: i * step, Label: decimal(i * step)})
	}
	return ticks
}

// powers marks the powers of base, and labels about eight of them.
func powers(base float64, label func(float64) string) plot.TickerFunc {
	return func(low, high float64) (ticks []plot.Tick) {
		const slack = 1e-9
		first, last := int(math.Ceil(math.Log(low)/math.Log(base)-slack)), int(math.Floor(math.Log(high)/math.Log(base)+slack))
		for exponent, step := first, (last-first)/9+1; exponent <= last; exponent++ {
			tick := plot.Tick{Value: math.Pow(base, float64(exponent))}
			if exponent%step == 0 {
				tick.Label = label(tick.Value)
			}
			ticks = append(ticks, tick)
		}
		return ticks
	}
}
