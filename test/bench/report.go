package main

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
)

// startBudget is the most that Keelson's median pod start may be, as a share of stock's.
const startBudget = 0.5

// quantile interpolates between the two nearest samples, of which there is at least one.
func quantile(samples []float64, q float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	position := q * float64(len(sorted)-1)
	below := int(position)
	above := min(below+1, len(sorted)-1)
	return sorted[below] + (sorted[above]-sorted[below])*(position-float64(below))
}

func printTable(out io.Writer, pods int, keelson, stock *figures) error {
	const seconds, mebibytes = "%.3f", "%.1f"
	rows := []string{"Figure\tSamples\tKeelson\tStock\tKeelson / stock"}
	for _, r := range []struct {
		name, format   string
		q              float64
		keelson, stock []float64
	}{
		{"Pod start, create to Ready: median (s)", seconds, 0.5, keelson.start, stock.start},
		{"Pod start: p99 (s)", seconds, 0.99, keelson.start, stock.start},
		{"Pod start: slowest (s)", seconds, 1, keelson.start, stock.start},
		{"Pod start with a CSI volume: median (s)", seconds, 0.5, keelson.volumeStart, stock.volumeStart},
		{"Pod deletion: median (s)", seconds, 0.5, keelson.deletion, stock.deletion},
		{"Pod deletion: slowest (s)", seconds, 1, keelson.deletion, stock.deletion},
		{"ConfigMap edit, to the file: median (s)", seconds, 0.5, keelson.edit, stock.edit},
		{"Resident memory, no pods: median (MiB)", mebibytes, 0.5, keelson.idleMemory, stock.idleMemory},
		{fmt.Sprintf("Resident memory, %d pods: median (MiB)", pods), mebibytes, 0.5, keelson.loadedMemory, stock.loadedMemory},
	} {
		if len(r.keelson) == 0 {
			rows = append(rows, r.name+"\t0\tnot run\tnot run\t")
			continue
		}
		cell := func(samples []float64) string {
			text := fmt.Sprintf(r.format, quantile(samples, r.q))
			if r.q == 0.5 && len(samples) > 1 {
				text += fmt.Sprintf(" ["+r.format+" to "+r.format+"]", quantile(samples, 0.25), quantile(samples, 0.75))
			}
			return text
		}
		ratio := quantile(r.keelson, r.q) / quantile(r.stock, r.q)
		rows = append(rows, fmt.Sprintf("%s\t%d\t%s\t%s\t%.2g", r.name, len(r.keelson), cell(r.keelson), cell(r.stock), ratio))
	}
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	if _, err := fmt.Fprintf(table, "%s\n\nBrackets hold the middle half of the samples. Compare figures only within one run.\n", strings.Join(rows, "\n")); err != nil {
		return err
	}
	return table.Flush()
}

// verdict fails a run in which Keelson starts pods too slowly.
func verdict(keelson, stock *figures) error {
	if ratio := quantile(keelson.start, 0.5) / quantile(stock.start, 0.5); ratio > startBudget {
		return fmt.Errorf("the median pod start on Keelson is %.3f of stock's, and may be at most %.1f", ratio, startBudget)
	}
	return nil
}
