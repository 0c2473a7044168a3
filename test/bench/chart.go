package main

import (
	"bytes"
	"fmt"
	"html"
)

// chart draws a panel of bars for each figure that has a target, as SVG.
func chart(all results) []byte {
	const columns, panelWidth, panelHeight, labelWidth, barWidth, barHeight, margin = 3, 300, 106, 72, 165, 17, 14
	colours := map[string]string{keelson: "#0b6bcb", theFloor: "#7cc4a4", oldStock: "#9aa3ad", newStock: "#5f6873"}
	var body bytes.Buffer
	panels := 0
	for _, line := range rows() {
		if _, measured := all.value(keelson, line.figure, line.q); !measured || len(line.targets) == 0 {
			continue
		}
		longest := 0.0
		for _, name := range candidates() {
			value, _ := all.value(name, line.figure, line.q) // zero if it was not measured
			longest = max(longest, value)
		}
		heading := line.name
		if line.unit != "" {
			heading += " (" + line.unit + ")"
		}
		x, y := margin+panels%columns*panelWidth, margin+12+panels/columns*panelHeight
		fmt.Fprintf(&body, "<text x=\"%d\" y=\"%d\" font-weight=\"bold\">%s</text>\n", x, y, html.EscapeString(heading))
		for _, name := range candidates() {
			if value, measured := all.value(name, line.figure, line.q); measured {
				y += barHeight
				length, label := 1, digits(2, value)
				if withinNoise(all.samples(name, line.figure)) {
					label = noise
				}
				if value > 0 {
					length = max(int(barWidth*value/longest), 1)
				}
				fmt.Fprintf(&body, `<text x="%d" y="%d">%s</text><rect x="%d" y="%d" width="%d" height="%d" fill="%s"/><text x="%d" y="%[2]d">%[10]s</text>`+"\n",
					x, y, title(name), x+labelWidth, y-barHeight+6, length, barHeight-4, colours[name], x+labelWidth+length+5, label)
			}
		}
		panels++
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="11" fill="#1f2328">
<title>Keelson beside stock and the runtime's floor. Shorter is better.</title>
<rect width="100%%" height="100%%" fill="white"/>
%s</svg>
`, margin+columns*panelWidth, margin+(panels+columns-1)/columns*panelHeight, body.Bytes())
}
