package main

import (
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"
)

func title(name string) string {
	name = strings.ToUpper(name[:1]) + strings.ReplaceAll(name[1:], "-", " ")
	if patch := strings.LastIndexByte(name, '.'); patch >= 0 {
		return name[:patch]
	}
	return name
}

// digits writes a number with so many significant digits, and never an exponent.
func digits(n int, value float64) string {
	places := 0
	if value != 0 {
		places = max(n-1-int(math.Floor(math.Log10(math.Abs(value)))), 0)
	}
	return strconv.FormatFloat(value, 'f', places, 64)
}

// printFigures writes a Markdown table.
func printFigures(out io.Writer, all results) error {
	head := "| Figure | n |"
	for _, name := range candidates() {
		head += " " + title(name) + " |"
	}
	lines := []string{head + " Keelson's ratio (target) |", "|" + strings.Repeat("---|", len(candidates())+3)}
	for _, line := range rows() {
		name := line.name
		if line.unit != "" {
			name += " (" + line.unit + ")"
		}
		cells := []string{name, strconv.Itoa(len(all.samples(keelson, line.figure)))}
		for _, name := range candidates() {
			cells = append(cells, cell(all.samples(name, line.figure), line.q))
		}
		lines = append(lines, "| "+strings.Join(append(cells, ratios(all, line)), " | ")+" |")
	}
	_, err := fmt.Fprintf(out, "%s\n\nFigures are medians of n samples, with the least and the greatest in brackets. \"Stock\" is the better release.\n", strings.Join(lines, "\n"))
	return err
}

const noise = "within noise"

// withinNoise reports whether the samples of a difference fall on both sides of zero, or below it.
func withinNoise(samples []float64) bool { return len(samples) > 0 && quantile(samples, 0) < 0 }

func cell(samples []float64, q float64) string {
	if len(samples) == 0 {
		return ""
	} else if withinNoise(samples) {
		return noise
	}
	text := digits(2, quantile(samples, q))
	if least, most := digits(2, quantile(samples, 0)), digits(2, quantile(samples, 1)); q == median && least != most {
		text += " [" + least + " to " + most + "]"
	}
	return text
}

func ratios(all results, line row) string {
	var parts []string
	for _, t := range line.targets {
		if ratio, met, compared := all.compare(line, t); compared {
			text := fmt.Sprintf("%s× %s (%g)", digits(2, ratio), strings.ToLower(title(t.against)), t.limit)
			if withinNoise(all.samples(keelson, line.figure)) {
				text = fmt.Sprintf("%s (%g)", noise, t.limit)
			}
			if !met {
				text += " **missed**"
			}
			parts = append(parts, text)
		}
	}
	return strings.Join(parts, "; ")
}
