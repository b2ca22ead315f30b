package dev.statestore.hook;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.net.InetSocketAddress;
import java.util.Arrays;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;

/**
 * A coordinator's HTTP API for the operator.
 *
 * <p>{@code GET /POD_UID} returns a JSON report with the owner of each partition. {@code PUT /POD_UID} replaces the
 * routes. Its body is a line with the routes' version, then one {@code OWNER,WORKER,... PARTITION} line per
 * partition.
 *
 * <p>The pod's UID acts as the credential: only clients that may read the pod know it.
 */
final class RouteServer {
    private static final int PORT = 9751;
    private static final int REPORT_FORMAT_VERSION = 1;

    /** Maps a partition to the owner that the operator observed, followed by the workers to try. */
    static volatile Map<String, List<String>> routes = Collections.emptyMap();
    static volatile long lastOperatorRequestNs;
    private static String routesVersion = "";

    private RouteServer() {}

    /** Returns no route after an error in the hook, or if the operator's last request is older than {@code ttlNs}. */
    static Map<String, List<String>> getRoutes(long ttlNs) {
        boolean isEnforced = Agent.status.getError() == null && System.nanoTime() - lastOperatorRequestNs < ttlNs;
        return isEnforced ? routes : Collections.emptyMap();
    }

    /** {@code engineFields} returns the engine's members of the report's JSON object. */
    static void start(Callable<String> engineFields) {
        // The server's threads inherit the daemon flag from the thread that starts the server.
        Thread starter = new Thread(() -> {
            try {
                HttpServer server = HttpServer.create(new InetSocketAddress(PORT), 0);
                server.createContext("/".concat(System.getenv("STATESTORE_POD_UID")),
                        exchange -> handleRequest(exchange, engineFields));
                server.start();
            } catch (Throwable failure) {
                Agent.status.recordError("could not listen for the operator on port " + PORT + ": " + failure);
            }
        }, "statestore");
        starter.setDaemon(true);
        starter.start();
    }

    static void handleRequest(HttpExchange exchange, Callable<String> engineFields) throws IOException {
        lastOperatorRequestNs = System.nanoTime();
        try {
            if (exchange.getRequestMethod().equals("PUT")) {
                readRoutes(new BufferedReader(new InputStreamReader(exchange.getRequestBody(), UTF_8)));
                exchange.sendResponseHeaders(204, -1);
            } else {
                byte[] report = buildReport(engineFields).getBytes(UTF_8);
                exchange.sendResponseHeaders(200, report.length);
                exchange.getResponseBody().write(report);
            }
        } catch (Exception coordinatorUnavailable) {
            exchange.sendResponseHeaders(503, -1);
        } finally {
            exchange.close();
        }
    }

    private static void readRoutes(BufferedReader lines) throws IOException {
        String newVersion = lines.readLine();
        Map<String, List<String>> newRoutes = new HashMap<>();
        for (String line = lines.readLine(); line != null; line = lines.readLine()) {
            String[] workersAndPartition = line.split(" ", 2);
            newRoutes.put(workersAndPartition[1], Arrays.asList(workersAndPartition[0].split(",")));
        }
        routes = newRoutes;
        routesVersion = newVersion;
    }

    private static String buildReport(Callable<String> engineFields) throws Exception {
        // The version is read first, so that the engine's fields are never older than the routes that it names.
        return "{\"version\":" + REPORT_FORMAT_VERSION
                + ",\"routes\":" + Status.quoteJson(routesVersion)
                + "," + engineFields.call()
                + ",\"problem\":" + Status.quoteJson(Agent.status.getError()) + "}";
    }
}
