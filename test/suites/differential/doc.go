// Package differential sends the same pods to a stock node and a Keelson node, and compares what
// each asked its runtime to create, the final statuses and the event reasons.
//
// It needs root and bin/keelson, and starts a lab of its own. The pods are in testdata/pods.yaml.
// To send only some, give a regular expression for their names:
//
//	go -C test test ./suites/differential -pods 'env-|dns-'
package differential
