package dev.statestore.hook;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.sun.net.httpserver.HttpServer;
import dev.statestore.hook.SparkStubs.Progress;
import dev.statestore.hook.SparkStubs.ProgressEvent;
import dev.statestore.hook.SparkStubs.ProviderId;
import dev.statestore.hook.SparkStubs.Rdd;
import dev.statestore.hook.SparkStubs.Split;
import dev.statestore.hook.SparkStubs.StateOperator;
import dev.statestore.hook.SparkStubs.StoreCoordinator;
import dev.statestore.hook.SparkStubs.StoreId;
import dev.statestore.hook.SparkStubs.TaskSetManager;
import java.io.InputStream;
import java.net.HttpURLConnection;
import java.net.InetSocketAddress;
import java.net.Proxy;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import scala.collection.immutable.Nil$;

/** Sends routes to the driver API on a loopback port, and checks where the hook lets a partition's task run. */
final class RoutesTest extends HookTestBase {
    private static final String PARTITION = "s3a://state/my orders/state/0/3";

    private final List<TaskSetManager> stages = new ArrayList<>();
    private HttpServer server;

    @BeforeEach
    void startServer() throws Exception {
        SparkDriverHook.PARTITIONS.clear();
        RouteServer.routes = Map.of();
        SparkDriverHook.checksStaleFiles = false;
        server = HttpServer.create(new InetSocketAddress("127.0.0.1", 0), 0);
        server.createContext("/uid", exchange -> RouteServer.handleRequest(exchange, SparkDriverReport::formatFields));
        server.start();
    }

    @AfterEach
    void stopServerAndStages() {
        server.stop(0);
        stages.forEach(stage -> stage.isZombie = true);
    }

    private HttpURLConnection openConnection() throws Exception {
        URI uri = URI.create("http://127.0.0.1:" + server.getAddress().getPort() + "/uid");
        return (HttpURLConnection) uri.toURL().openConnection(Proxy.NO_PROXY);
    }

    /** {@code executors} is the owner that the operator observed, followed by the executors to try. */
    private void putRoute(String executors) throws Exception {
        HttpURLConnection connection = openConnection();
        connection.setRequestMethod("PUT");
        connection.setDoOutput(true);
        String body = "v7\n" + executors + " " + PARTITION + "\n";
        connection.getOutputStream().write(body.getBytes(StandardCharsets.UTF_8));
        assertEquals(204, connection.getResponseCode());
    }

    private String fetchReport() throws Exception {
        try (InputStream body = openConnection().getInputStream()) {
            return new String(body.readAllBytes(), StandardCharsets.UTF_8);
        }
    }

    private static scala.collection.immutable.List getPreferredLocations(String owner) {
        StoreCoordinator coordinator = new StoreCoordinator(owner == null ? null : "executor_host_" + owner);
        SparkDriverHook.onLocationQuery(coordinator, new ProviderId(new StoreId(PARTITION, "default")));
        return (scala.collection.immutable.List) SparkDriverHook.getPreferredLocations(
                coordinator.getPreferredLocations(), new Rdd(Nil$.MODULE$), new Split(3));
    }

    private TaskSetManager startStage(String owner, String... liveExecutors) {
        stages.add(new TaskSetManager(getPreferredLocations(owner), liveExecutors));
        return stages.getLast();
    }

    /** Offers the stage's task to executors 1 to 3, and returns those that may run it. */
    private static List<String> listAllowedExecutors(TaskSetManager stage) {
        List<String> executors = Stream.of("1", "2", "3")
                .filter(executor -> !SparkDriverHook.isTaskExcluded(false, stage, 0, executor))
                .toList();
        assertNull(Agent.status.getError());
        return executors;
    }

    @Test
    void preferredLocationsAreTheOwnerTheRouteAndTheMarker() throws Exception {
        putRoute("1,2,1,3");
        assertEquals("executor_host_1 :: executor_host_2 :: executor_host_3 :: executor_host_statestore:" + PARTITION
                + " :: Nil", getPreferredLocations("1").toString());
    }

    @Test
    void statelessRddKeepsItsLocations() {
        getPreferredLocations("1");
        Object locations = Nil$.MODULE$;
        assertSame(locations, SparkDriverHook.getPreferredLocations(locations, new Rdd(Nil$.MODULE$), new Split(0)));
    }

    @Test
    void taskRunsOnlyOnTheFirstLiveExecutorOfItsRoute() throws Exception {
        putRoute("1,1,2,3");
        assertEquals(List.of("1"), listAllowedExecutors(startStage("1", "1", "2", "3")));
        assertEquals(List.of("2"), listAllowedExecutors(startStage("1", "2", "3")));
    }

    @Test
    void routeMovesAPartitionOffALiveOwner() throws Exception {
        putRoute("1,2");
        assertEquals(List.of("2"), listAllowedExecutors(startStage("1", "1", "2", "3")));
    }

    @Test
    void partitionThatMovedAfterTheOperatorObservedItStays() throws Exception {
        putRoute("1,1,2");
        assertEquals(List.of("3"), listAllowedExecutors(startStage("3", "1", "2", "3")));
    }

    @Test
    void partitionWithADeadOwnerFollowsARouteSentDuringTheStage() throws Exception {
        TaskSetManager stage = startStage("1", "2", "3");
        assertEquals(List.of("1", "2", "3"), listAllowedExecutors(stage));
        putRoute("1,3");
        assertEquals(List.of("3"), listAllowedExecutors(stage));
    }

    @Test
    void retriedOrSpeculativeTaskRunsAnywhere() throws Exception {
        putRoute("1,2");
        TaskSetManager retriedStage = startStage("1", "1", "2", "3");
        retriedStage.numFailures[0] = 1;
        assertEquals(List.of("1", "2", "3"), listAllowedExecutors(retriedStage));
        TaskSetManager speculativeStage = startStage("1", "1", "2", "3");
        speculativeStage.copiesRunning[0] = 1;
        assertEquals(List.of("1", "2", "3"), listAllowedExecutors(speculativeStage));
    }

    @Test
    void executorThatSparkExcludesStaysExcluded() throws Exception {
        putRoute("1,2");
        assertTrue(SparkDriverHook.isTaskExcluded(true, startStage("1", "1", "2"), 0, "2"));
    }

    @Test
    void routesExpireWithoutOperatorRequests() throws Exception {
        putRoute("1,2");
        RouteServer.lastOperatorRequestNs -= Duration.ofSeconds(121).toNanos();
        assertEquals(List.of("1", "2", "3"), listAllowedExecutors(startStage("1", "1", "2", "3")));
    }

    @Test
    void recordedErrorDisablesRoutes() throws Exception {
        putRoute("1,2");
        Agent.status.recordError("could not instrument TaskSetManager");
        assertFalse(SparkDriverHook.isTaskExcluded(false, startStage("1", "1", "2"), 0, "1"));
    }

    @Test
    void loadingEndsWithTheStageThatMovedAPartition() throws Exception {
        putRoute("1,2");
        TaskSetManager stage = startStage("1", "1", "2");
        assertTrue(SparkDriverHook.isTaskExcluded(false, stage, 0, "1"));
        assertFalse(SparkDriverHook.isLoading());
        assertFalse(SparkDriverHook.isTaskExcluded(false, stage, 0, "2"));
        assertTrue(SparkDriverHook.isLoading());
        stage.isZombie = true;
        assertFalse(SparkDriverHook.isLoading());
    }

    @Test
    void reportHasTheWireFormat() throws Exception {
        putRoute("1,1");
        TaskSetManager stage = startStage("1", "1");
        stage.properties.put("spark.sql.streaming.stateStore.providerClass", "RocksDB");
        stage.properties.put("spark.sql.streaming.stateStore.rocksdb.changelogCheckpointing.enabled", "true");
        listAllowedExecutors(stage);
        for (long rowCount : new long[] {10, 30}) {
            StateOperator operator =
                    new StateOperator(Map.of("hits", rowCount / 10, "hits.partition_3", 1L), rowCount, 2);
            SparkProgressHook.onQueryProgress(new ProgressEvent(new Progress("query", operator)));
        }

        // The last element of a partition is its idle time, which depends on the speed of this machine.
        assertEquals("""
                {"version":1,"routes":"v7","loading":false,"checksStaleFiles":true,"progress":{\
                "all":{"hits":4,"numRowsTotal":40,"numStateStoreInstances":4},\
                "last":{"hits":3,"numRowsTotal":30,"numStateStoreInstances":2}},\
                "partitions":[["s3a://state/my orders/state/0/3","1","RocksDB",0]],"problem":null}""",
                fetchReport().replaceAll(",\\d]],", ",0]],"));
    }
}
