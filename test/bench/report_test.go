package main

import (
	"strings"
	"testing"
)

func TestQuantileInterpolatesUnsortedSamples(t *testing.T) {
	for q, want := range map[float64]float64{0: 1, 0.25: 1.75, 0.5: 3, 1: 8} {
		if got := quantile([]float64{8, 1, 4, 2}, q); got != want {
			t.Errorf("quantile %v is %v, want %v", q, got, want)
		}
	}
}

func TestRunFailsAboveHalfOfStocksMedianStart(t *testing.T) {
	stock := &figures{start: []float64{1, 2, 30}}
	for median, passes := range map[float64]bool{0.5: true, 1: true, 1.01: false} {
		if err := verdict(&figures{start: []float64{0.1, median, 9}}, stock); (err == nil) != passes {
			t.Errorf("a median of %v against 2: got %v", median, err)
		}
	}
}

func TestTableHasSpreadsRatiosAndWhatWasNotRun(t *testing.T) {
	var out strings.Builder
	if err := printTable(&out, 15, &figures{start: []float64{0.1, 0.2, 0.3}}, &figures{start: []float64{1, 1, 1}}); err != nil {
		t.Fatal(err)
	}
	text := strings.Join(strings.Fields(out.String()), " ")
	for _, want := range []string{"median (s) 3 0.200 [0.150 to 0.250] 1.000 [1.000 to 1.000] 0.2 ", "to the file: median (s) 0 not run"} {
		if !strings.Contains(text, want) {
			t.Errorf("the table lacks %q:\n%s", want, &out)
		}
	}
}
