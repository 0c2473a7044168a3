// Collector runs the OpenTelemetry Collector's own OTLP receiver on its usual port, and prints
// what arrives. It is a module of its own, to keep the Collector's versions out of the tests'.
package main

import (
	"context"
	"fmt"
	"log"

	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/consumer"
	"go.opentelemetry.io/collector/pdata/ptrace"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
	"go.opentelemetry.io/collector/receiver/receivertest"
)

func main() {
	ctx, factory := context.Background(), otlpreceiver.NewFactory()
	config := factory.CreateDefaultConfig()
	must(confmap.NewFromStringMap(map[string]any{"protocols::grpc::endpoint": "127.0.0.1:4317"}).Unmarshal(config))
	printer, err := consumer.NewTraces(func(_ context.Context, traces ptrace.Traces) error {
		text, err := new(ptrace.JSONMarshaler).MarshalTraces(traces)
		fmt.Printf("%s\n", text)
		return err
	})
	must(err)
	receiver, err := factory.CreateTraces(ctx, receivertest.NewNopSettings(factory.Type()), config, printer)
	must(err)
	must(receiver.Start(ctx, componenttest.NewNopHost()))
	select {}
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
