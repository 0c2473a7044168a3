package compiler

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unique"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Labels are sorted by key. Each pair is stored once for all the objects that have it.
type Labels []unique.Handle[label]

type label struct{ key, value string }

// NewLabels copies an object's labels.
func NewLabels(from map[string]string) Labels {
	labels := make(Labels, 0, len(from))
	for _, key := range slices.Sorted(maps.Keys(from)) {
		labels = append(labels, unique.Make(label{key, from[key]}))
	}
	return labels
}

func (l Labels) get(key string) (value string, found bool) {
	i, found := slices.BinarySearchFunc(l, key, func(h unique.Handle[label], key string) int { return cmp.Compare(h.Value().key, key) })
	if !found {
		return "", false
	}
	return l[i].Value().value, true
}

// A selector matches the labels that meet all its requirements. Unlike apimachinery's, it validates nothing, so a
// policy that an older API server accepted keeps its meaning.
type selector []metav1.LabelSelectorRequirement

func newSelector(from *metav1.LabelSelector) (s selector) {
	if from == nil {
		return nil
	}
	for _, key := range slices.Sorted(maps.Keys(from.MatchLabels)) {
		s = append(s, metav1.LabelSelectorRequirement{Key: key, Operator: metav1.LabelSelectorOpIn, Values: []string{from.MatchLabels[key]}})
	}
	return append(s, from.MatchExpressions...)
}

func (s selector) matches(labels Labels) bool {
	for i := range s {
		value, has := labels.get(s[i].Key)
		met := false
		switch s[i].Operator {
		case metav1.LabelSelectorOpIn:
			met = has && slices.Contains(s[i].Values, value)
		case metav1.LabelSelectorOpNotIn:
			met = !has || !slices.Contains(s[i].Values, value)
		case metav1.LabelSelectorOpExists:
			met = has
		case metav1.LabelSelectorOpDoesNotExist:
			met = !has
		}
		if !met {
			return false
		}
	}
	return true
}

// String differs between any two selectors that differ.
func (s selector) String() string {
	var text strings.Builder
	for _, r := range s {
		fmt.Fprintf(&text, "%q %s %q,", r.Key, r.Operator, r.Values)
	}
	return text.String()
}
